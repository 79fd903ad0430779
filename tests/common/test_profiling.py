import torch
from accelerate import Accelerator

from common import profiling


def test_each_moment_of_a_step_is_booked_to_its_phase(monkeypatch):
    clock = [0]

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(profiling, "_now", lambda: clock[0])
    accelerator, model, stopwatch = Accelerator(cpu=True), torch.nn.Linear(1, 1), profiling.Stopwatch()
    model.register_forward_hook(lambda *_: spend(2))
    model.bias.register_hook(lambda _: spend(8))
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters()))
    stopwatch.follow(accelerator, model, optimizer)
    stopwatch.start()

    optimizer.zero_grad()
    for _ in range(2):
        spend(1)
        loss = model(torch.ones(1)).sum()
        accelerator.log({"inside": 1})
        spend(4)
        accelerator.backward(loss)
    spend(100)  # The gradients are exchanged.
    optimizer.step()
    spend(200)  # The model is kept up.
    accelerator.log({"loss": 1})
    spend(1000)
    stopwatch.enter("data")
    assert stopwatch.seconds == {
        "data": 2,
        "forward": 4,
        "loss": 8,
        "backward": 16,
        "update": 300,
        profiling.LOGS: 1000,
    }
