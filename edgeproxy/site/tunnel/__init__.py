"""The tunnel that carries Service traffic between nodes where the pod network cannot."""
