"""How many objects to ask for in a list's next page. No I/O.

A page that takes too long is lost whole, as only its end makes its token usable: kube-apiserver cuts a
request off after 60 s. But small pages waste a thin link too, as the server zips only replies of more than
128 KiB, and zipping saves three quarters or more. So each page is sized by the rate of the one before, to
take `seconds`, and is kept large enough to be zipped unless the server has cut such a page off.
"""

from math import ceil

from msgspec import Struct, structs

ZIPPED_FROM = 128 << 10

_USUAL_ITEMS = 500
_ZIP_MARGIN = 1.4  # The next objects may be smaller than the last.
_HOPELESS = 2.5  # Times `seconds`, which leaves a margin to the server's 60.


class Progress(Struct):
    """Of one page."""

    items: int = 0
    size: int = 0  # Of those, in bytes of JSON.
    zipped: bool = False


class PageSize:
    """For an API server. `items` is the limit for the next request."""

    def __init__(self, seconds: float) -> None:
        self.items = _USUAL_ITEMS
        self.is_slow = False  # The link, and not the server's effort, sets the size.
        self._seconds = seconds
        self._server_zips = True
        self._ceiling = float("inf")
        self._judged = Progress(), 0.0  # The page in progress when it was last judged, and its seconds then.
        self._planned: tuple[int, int] | None = None  # What a dropped page has shown to fit, and the floor.

    def arrived(self, page: Progress, seconds: float, listed: int, remaining: int | None) -> None:
        """`listed` objects have come so far, and `remaining` are to come, if the server says."""
        fitting, floor = self._planned or (self._at_rate(page, seconds), self._floor(page, page))
        self._planned = None
        # Each page costs the server a walk over all that is left, so a long list gets larger ones.
        usual, fitting = max(_USUAL_ITEMS, listed // 4), max(fitting, floor, 1)
        self.is_slow = fitting < usual and page.items > 0
        if self.is_slow and remaining and remaining < fitting + floor:
            fitting = remaining  # Or a last page would be left that is too small to be zipped.
        self._ceiling = self._ceiling * 1.25 + 1
        self.items = int(min(fitting if self.is_slow else usual, self._ceiling))

    def begins(self) -> None:
        self._judged = Progress(), 0.0

    def gives_up(self, page: Progress, seconds: float) -> bool:
        """Whether to drop a page in progress, because the rest would be late at the latest objects' rate."""
        before, then = self._judged
        if page.items == before.items or not (page.zipped or page.size > ZIPPED_FROM):
            return False  # There is nothing to go by, or it may be a short list that is about to end.
        self._judged = structs.replace(page), seconds
        latest = Progress(page.items - before.items, page.size - before.size)
        rate, floor = latest.items / (seconds - then), self._floor(page, latest)
        if self.items <= max(page.items + rate * max(0, self._seconds * _HOPELESS - seconds), 2 * floor):
            return False
        self._planned = int(page.items + rate * max(0, self._seconds - seconds)), floor
        self.items, self.is_slow = 1, True  # One object comes first, to learn how many there are.
        return True

    def cut_off(self, page: Progress) -> None:
        """The server has ended a page before its end."""
        if page.items:
            self._server_zips &= page.zipped or self.items * page.size / page.items <= ZIPPED_FROM
            self._ceiling = self.items = max(1, page.items * 2 // 3)
            self.is_slow = True

    def _at_rate(self, page: Progress, seconds: float) -> int:
        return int(page.items * self._seconds / max(seconds, 0.001))

    def _floor(self, page: Progress, latest: Progress) -> int:
        """The fewest objects whose page is zipped, if they are like the `latest` of this one."""
        self._server_zips &= page.zipped or page.size <= ZIPPED_FROM
        return ceil(ZIPPED_FROM * _ZIP_MARGIN * latest.items / (latest.size or 1)) if self._server_zips else 0
