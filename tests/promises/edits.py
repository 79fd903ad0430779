"""Edits that people make to a copy of the starter, as pairs of old and new text."""

PREPARE = "    model, optimizer = accelerator.prepare(model, optimizer)\n"
OPTIMIZER = "    optimizer = torch.optim.AdamW(model.parameters(), spec.lr)\n"
LOSS = "        loss = F.l1_loss(sdf, true_sdf[batch.indices])\n"
BACKWARD = "        accelerator.backward(loss * batch.weight)\n"
UPDATE = "            optimizer.step()\n"
LOG = "            accelerator.log(losses, step=state.step)\n"
LAYERS = "*hidden, nn.Linear(spec.width, 1)"
NEW_MODEL = "def new_model("
RETURN = "    return micro_batches.means\n"


def before(anchor, *lines, indent=None):
    indent = anchor[: len(anchor) - len(anchor.lstrip())] if indent is None else indent
    return anchor, "".join(f"{indent}{line}\n" for line in lines) + anchor


def after(anchor, *lines):
    return anchor, anchor + before(anchor, *lines)[1].removesuffix(anchor)


def last_layer(source):
    """Puts the module `Extra` between the hidden layers and the last."""
    return [(NEW_MODEL, f"{source}\n\n{NEW_MODEL}"), (LAYERS, "*hidden, Extra(spec.width), nn.Linear(spec.width, 1)")]


GROWING = """
class Extra(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rows = nn.Parameter(torch.full((2, width), 0.1))

    def forward(self, x):
        return x * (1 + self.rows.sin().sum(dim=0))
"""
COUNTING = """
class Extra(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.seen += len(x)
        return x * (1 + 0 * self.seen.item())
"""
SOMETIMES = """
class Extra(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rare, self.never = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x
"""
GROW = [
    "if state.step in (2, 6):",
    "    extra = accelerator.unwrap_model(model)[4]",
    "    old, grown = extra.rows, torch.cat([extra.rows.detach(), extra.rows.detach()[:1] / 2])",
    "    optimizer.state.pop(old, None)",
]

EXACT = {
    "plain": [],
    "second optimiser": [
        (
            OPTIMIZER,
            "    optimizer = torch.optim.AdamW(model[:3].parameters(), spec.lr)\n"
            "    second = accelerator.prepare(torch.optim.SGD(model[3:].parameters(), 0.05, momentum=0.9))\n",
        ),
        after(UPDATE, "second.step()", "second.zero_grad()"),
    ],
    "scheduler": [
        after(PREPARE, "scheduler = accelerator.prepare(torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.3))"),
        after(UPDATE, "scheduler.step()"),
    ],
    "scheduler that acts on scores": [
        after(
            PREPARE,
            "plateau = accelerator.prepare(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, 'min', 0.1, 0, 1))",
        ),
        before("            if state.finished:\n", "    plateau.step(scores['sdf_error'])"),
    ],
    "moving average": [
        before(
            PREPARE,
            "mean = torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)",
            "ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=mean)",
            "accelerator.register_for_checkpointing(ema)",
        ),
        after(UPDATE, "ema.update_parameters(model)", "losses['ema'] = ema(points[:9]).sum().item()"),
    ],
    "tied weights": [
        (
            "    return nn.Sequential(",
            "    (again := nn.Linear(spec.width, spec.width)).weight = hidden[2].weight\n    return nn.Sequential(",
        ),
        (LAYERS, "*hidden, again, nn.Linear(spec.width, 1)"),
    ],
    "parameter outside the model": [
        before(NEW_MODEL, "GAIN = nn.Parameter(torch.ones(()))", "", indent=""),
        ("AdamW(model.parameters()", "AdamW([*model.parameters(), GAIN]"),
        ("l1_loss(sdf, ", "l1_loss(GAIN * sdf, "),
    ],
    "parameter that is replaced by a larger one": [
        *last_layer(GROWING),
        before(
            LOG,
            *GROW,
            "    extra.rows = nn.Parameter(grown)",
            "    group = optimizer.param_groups[0]",
            "    group['params'] = [extra.rows if x is old else x for x in group['params']]",
        ),
    ],
    "parameter that grows in place": [*last_layer(GROWING), before(LOG, *GROW, "    old.data, old.grad = grown, None")],
    "growth with a new optimiser, prepared again": [
        *last_layer(GROWING),
        before(
            LOG,
            *GROW,
            "    extra.rows, model = nn.Parameter(grown), accelerator.unwrap_model(model)",
            "    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), spec.lr))",
        ),
    ],
    "second network": [
        before(NEW_MODEL, "OTHERS = []", "", indent=""),
        after(
            PREPARE,
            "critic = nn.Linear(3, 1)",
            "critic, its_optimizer = accelerator.prepare(critic, torch.optim.RMSprop(critic.parameters()))",
            "OTHERS.append(critic)",
        ),
        ("l1_loss(sdf, ", "l1_loss(sdf + OTHERS[-1](points[batch.indices])[:, 0], "),
        after(UPDATE, "its_optimizer.step()", "its_optimizer.zero_grad()"),
    ],
    "two backward passes, and a second derivative": [
        after(
            BACKWARD,
            "places = batch.uniform(3, 'eikonal').requires_grad_()",
            "(slopes,) = torch.autograd.grad(model(places).sum(), places, create_graph=True)",
            "accelerator.backward((slopes.norm(dim=1) - 1).square().mean() * batch.weight)",
        )
    ],
    "parameter that only some items use, outside forward": [
        *last_layer(SOMETIMES),
        after(
            LOSS,
            "if state.step % 2 and batch.positions[0] == 0:",
            "    loss = loss + accelerator.unwrap_model(model)[4].rare.square().sum() / len(sdf)",
        ),
    ],
    "layer that is frozen and thawed": [
        before(
            "            optimizer.zero_grad()\n",
            "accelerator.unwrap_model(model)[0].requires_grad_(state.step not in (2, 3, 4, 5))",
        ),
    ],
    "buffer that is summed after the loop": [
        *last_layer(COUNTING.replace("self.seen += len(x)", "pass")),
        before("    for batch in micro_batches(", "seen = torch.zeros(())"),
        after(LOSS, "seen += len(sdf)"),
        before(RETURN, "accelerator.unwrap_model(model)[4].seen += accelerator.reduce(seen, 'sum')"),
    ],
}
"""They keep every promise."""

DRAWING = {
    "dropout": [(LAYERS, "*hidden, nn.Dropout(0.3), nn.Linear(spec.width, 1)")],
    "torch.rand": [("l1_loss(sdf, ", "l1_loss(sdf + torch.rand(len(sdf)) / 9, ")],
    "np.random": [
        ("import torch\n", "import numpy as np\nimport torch\n"),
        ("l1_loss(sdf, ", "l1_loss(sdf + np.random.rand() / 9, "),
    ],
}
"""They resume exactly, and depend on how a batch is split."""

TEACHER = last_layer(SOMETIMES)
ACCUMULATING = last_layer(COUNTING)
LOADER = [after(PREPARE, "loader = accelerator.prepare(torch.utils.data.DataLoader(range(12), batch_size=3))")]
UNSAVED = [
    after(PREPARE, "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.3)"),
    after(UPDATE, "scheduler.step()"),
]
UNWEIGHTED = [(BACKWARD, "        accelerator.backward(loss)\n")]
COMMAND = [
    ('"evaluate", "predict")', '"evaluate", "predict", "count")'),
    before(
        '            if args.command == "evaluate":\n',
        "if args.command == 'count':",
        "    return print(len(args.input), 'at', checkpoint.step)",
    ),
]
