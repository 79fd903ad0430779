"""`Clock`, which is now `TrainState`."""

from common.state import MAX_STORED_ORDER as MAX_STORED_ORDER
from common.state import ORDER_AHEAD as ORDER_AHEAD
from common.state import TrainState

Clock = TrainState
