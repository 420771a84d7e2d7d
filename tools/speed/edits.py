"""Edits of ppo_lstm.py for the speed benchmark, as users make them."""

from pathlib import Path

LOGGING = "            schedule = {"
DESCENT = '    stats["grad_norm"] = descend('
ENCODING = "        features, state = self.core(self.encoder(obs), state, starts)\n"
HEADS = "        if envs.privileged_size:  # --critic-keys\n"

PREDICTION = (
    (HEADS, f'        self.predictor = nn.Linear(self.core.output_dim, envs.shapes["vector"][0])\n{HEADS}'),
    (ENCODING, f"{ENCODING}        self.features = features\n"),
    (
        DESCENT,
        '    errors = agent.predictor(agent.features[:, :-1]) - batch.obs["vector"][:, 1:]\n'
        f"    loss = loss + 0.1 * (errors.square().mean(-1) * ~batch.starts[:, 1:]).mean()\n{DESCENT}",
    ),
)
READING = ((DESCENT, f'    stats["loss"] = torch.tensor(loss.item())\n{DESCENT}'),)
EDITS = {  # each with the share of the unedited script's speed that we hope for
    "a line in train": (0.95, ((LOGGING, f'            tags["charts/spread"] = rollout.values.std()\n{LOGGING}'),)),
    "a loss that predicts the next observation": (0.7, PREDICTION),
    "the same, and .item() of the loss": (0.7, PREDICTION + READING),
}


def write_edited(script: Path, edits: list[list[str]]) -> Path:
    """Into the working folder."""
    source = script.read_text("utf-8")
    for old, new in edits:
        if source.count(old) != 1:
            raise ValueError(f"{script.name} does not have {old!r} exactly once: bring edits.py up to date")
        source = source.replace(old, new)
    copy = Path(script.name).resolve()
    copy.write_text(source, "utf-8")
    return copy
