"""Keeping a saved step true to the code after its `save`, which `script/tail.py` follows."""

from types import FrameType
from typing import NamedTuple, final

from shoal.checkpoint.script.loops import Loop
from shoal.checkpoint.script.script import Script
from shoal.checkpoint.script.tail import Ending
from shoal.checkpoint.voting import Voter
from shoal.checkpoint.writing import Saver


@final
class UnendedStep(NamedTuple):
    """One that `save` has been given, in a turn of the loop that has yet to end."""

    step: int
    is_written: bool
    voter: Voter
    saver: Saver

    def doubt(self) -> None:
        """Until the tail has ended, a job that resumed from this step would skip some of it."""
        if rescue := self.saver.rescue:
            rescue.spoil(self.step, f"the code after `save({self.step})` had work to do")
        if self.is_written:
            self.saver.mark_unended(self.step)

    def follow(self, script: Script, frame: FrameType, loop: Loop, is_noted: bool) -> None:
        """Write it again if the tail changes the state. If it `is_noted`, survivors could too."""
        step, is_written, voter, saver = self
        takes_snapshot = is_noted and voter.tails_do_work

        def finish(ending: Ending, has_changed: bool) -> None:
            must_vote = ending is Ending.NEXT_TURN and (is_written or takes_snapshot)
            if must_vote and voter.vote_again(step, is_written and has_changed, takes_snapshot):
                saver.write(step, on_begin=voter.clear_overdue)
                saver.wait()
            if ending is not Ending.RAISED:
                saver.mark_ended(step)

        has_trained = script.watch_for_backward()
        script.tails.begin(frame, loop, is_written, is_noted, has_trained, self.doubt, finish)
