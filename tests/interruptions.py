"""Ctrl-C at a chosen point."""

import sys

from operations import check

OURS = ("memferry", "concurrent.futures")  # which takes locks on our behalf


class Interruption:
    """Raises KeyboardInterrupt at the nth of the points in memferry at which Python could deliver it."""

    def __init__(self, nth=0):
        self.nth, self.points, self.place = nth, 0, None

    def __call__(self, frame, event, argument):
        is_ours, caller_is_ours = (
            each is not None and each.f_globals.get("__name__", "").startswith(OURS)
            for each in (frame, frame.f_back)
        )
        if {"call": is_ours or caller_is_ours, "c_return": is_ours, "return": caller_is_ours > is_ours}.get(
            event
        ):
            self.points += 1
            if self.points == self.nth:
                self.place = f"{event} in {frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt

    def strikes(self, attempt):
        try:
            sys.setprofile(self)
            result = attempt.call()
        except KeyboardInterrupt:
            attempt.after_failure()
            return True
        finally:
            sys.setprofile(None)
        check(attempt, result)
        return False
