"""What needs no kubelet. tests/cluster follows the pages themselves."""

from tests.lab.deploy.manual import ROOT, Reader


def test_the_api_server_accepts_each_platforms_values(api):
    files = sorted((ROOT / "daemonset/values").glob("*.yaml"))
    assert [
        each.name for each in files if f"`{each.name}`" not in (ROOT / "docs/install.md").read_text()
    ] == []
    for each in files:
        needs_address = "apiServers: [http" not in each.read_text()
        printed = Reader(api).type(
            f"helm template edgeproxy daemonset/chart -n kube-system --values {each} --set hub.enabled=true"
            f" {'--set apiServers={$API_SERVER}' * needs_address} | kubectl create --dry-run=server -f -"
        )
        assert "daemonset.apps/edgeproxy created" in printed
