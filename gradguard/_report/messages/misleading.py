"""Messages for gradients that are right but useless."""

from ..evidence import Chaos, MovingSwitch
from ..model import Finding


def chaos(found: Chaos) -> Finding:
    raise NotImplementedError


def moving_switch(found: MovingSwitch) -> Finding:
    raise NotImplementedError
