"""A user's own observation and action spaces."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from tiny_runs import make_envs, read, train
from toy_envs import Shaped, register


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.fixture
def task(monkeypatch):
    def flags(observations=None, actions=None, shown=None):
        spaces = (Discrete(2) if space is None else space for space in (observations, actions))
        given = dict(zip(("observation_space", "action_space"), spaces))
        return "--gym-id", register(monkeypatch, Shaped, **given, shown=shown), "--no-norm-obs"

    return flags


def assert_trains(*flags):
    train(*flags)
    assert read("summary")["final_return"] == 3 and read("summary")["max_logprob_drift"] < 1e-3


@pytest.mark.parametrize(
    "space, shown, vector",
    [
        (Box(-9, 9, ()), np.array(2, np.float32), [2]),
        (Box(-9, 9, (2, 2), np.float64), np.array([[1.0, 2], [3, 4]]), [1, 2, 3, 4]),
        (pixels(3), np.array([0, 7, 255], np.uint8), [0, 7, 255]),
        (Discrete(3), 2, [0, 0, 1]),
        (Discrete(3, start=-1), -1, [1, 0, 0]),
        (MultiDiscrete([2, 3], start=[5, -2]), np.array([6, -1]), [0, 1, 0, 1, 0]),
        (MultiDiscrete([[2], [3]], np.uint8), np.array([[0], [2]], np.uint8), [1, 0, 0, 0, 1]),
        (MultiBinary([2, 2]), np.array([[1, 0], [0, 1]], np.int8), [1, 0, 0, 1]),
        (
            Tuple([Discrete(2), Dict(a=Discrete(2, start=1), b=MultiBinary(1))]),
            (1, {"b": np.int8([1]), "a": 1}),
            [0, 1, 1, 0, 1],
        ),
    ],
    ids=lambda value: repr(value).replace("\n", "")[:40],
)
def test_vector_observations(task, space, shown, vector):
    assert make_envs(*task(space, shown=shown)).obs["vector"].tolist() == [vector] * 2
    assert_trains(*task(space), "--norm-obs")


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("shape", [(84, 84, 3), (37, 101, 1), (36, 36, 4), (35, 50, 3), (5, 9, 2), (7, 7, 20)], ids=str)
def test_images_of_any_size_in_either_order(task, shape, channels_first):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    shown = image.transpose(2, 0, 1) if channels_first else image
    obs = make_envs(*task(pixels(*shown.shape), shown=shown)).obs
    np.testing.assert_array_equal(obs["image0"][0], image, strict=True)
    assert_trains(*task(pixels(*shown.shape)), "--frame-stack", 2)


@pytest.mark.parametrize(
    "space, shape, dtype",
    [
        (pixels(9, 11), (9, 11, 1), torch.uint8),
        (pixels(4, 20, 20, 3), (20, 20, 12), torch.uint8),  # as Gymnasium's FrameStackObservation gives
        (pixels(9, 1), (9, 1, 1), torch.uint8),
        (Box(0, 1, (3, 9, 11)), (9, 11, 3), torch.float32),
        (Box(0, 10, (7, 7, 3), np.uint8), (7, 7, 3), torch.float32),  # symbols, which must not be divided by 255
    ],
    ids=str,
)
def test_grey_stacked_and_float_images(task, space, shape, dtype):
    image = make_envs(*task(space)).obs["image0"][0]
    assert (image.shape, image.dtype) == (shape, dtype)
    assert_trains(*task(space))


def test_nested_spaces_with_images(task):
    space = Dict({"eyes.both": Tuple([pixels(3, 40, 40), pixels(8, 6, 1)]), "body": Dict(arm=Discrete(4), z=Box(0, 1))})
    flags = (*task(space), "--frame-stack", 2, "--masked-indices", 4, "--max-episode-steps", 3)
    obs = make_envs(*flags).obs
    shapes = {name: part.shape[1:] for name, part in obs.items()}
    assert shapes == {"image0": (40, 40, 6), "image1": (8, 6, 2), "vector": (10,)}
    assert obs["vector"].sum(1).tolist() == [1, 1]  # the arm's one-hot: z is hidden
    assert_trains(*flags)


def test_an_image_is_copied_out_of_the_environments_buffer(task):
    envs = make_envs(*task(pixels(4, 4, 1), shown=np.zeros((4, 4, 1), np.uint8)))
    first = envs.obs["image0"]
    envs.vector.envs[0].unwrapped.shown += 1
    envs.step(torch.zeros(2, 1, dtype=torch.long))
    assert first[0].max() == 0 and envs.obs["image0"][0].min() == 1


@pytest.mark.parametrize(
    "space, chosen, received",
    [
        (Discrete(3, start=-1), [0], -1),
        (Discrete(1), [0], 0),
        (MultiDiscrete([2, 5], start=[10, -2]), [1, 4], [11, 2]),
        (MultiDiscrete([[2, 3], [4, 2]]), [1, 2, 3, 0], [[1, 2], [3, 0]]),
        (MultiBinary(3), [1, 0, 1], [1, 0, 1]),
        (MultiBinary([2, 1]), [0, 1], [[0], [1]]),
        (Box(np.float32([-1, 0]), np.float32([1, 0.5])), [-3.0, 0.5], [-1, 0.375]),
        (Box(np.float32([16, 3, 5]), np.float32([26, 3, np.inf])), [0.5, 0.5, 2.0], [23.5, 3, 8]),
        (Box(-np.inf, np.inf, (2, 1), np.float64), [-30.0, 2.5], [[-30], [2.5]]),
        (Box(-1, 1, ()), [0.5], 0.5),
        (Box(0, 5, (3,), np.uint8), [-2.0, -0.25, 9.0], [0, 2, 5]),
    ],
    ids=lambda value: repr(value).replace("\n", "")[:40],
)
@pytest.mark.filterwarnings("ignore:.*(WARN|Casting)")
def test_actions(task, space, chosen, received):
    envs = make_envs(*task(actions=space))
    envs.step(actions := torch.tensor([chosen] * 2))
    assert envs.vector.envs[0].unwrapped.actions[0].tolist() == received
    assert actions.tolist() == [chosen] * 2  # the agent learns from what it chose, not from what was clipped
    assert_trains(*task(actions=space))


@pytest.mark.parametrize(
    "spaces, message",
    [
        ({"observations": Text(5)}, "observes Text"),
        ({"observations": Dict(x=Discrete(2), y=Sequence(Discrete(2)))}, "observes Sequence"),
        ({"actions": Tuple([Discrete(2), Text(5)])}, "acts in Tuple"),
    ],
)
def test_unsupported_spaces_are_refused(task, tmp_path, spaces, message):
    with pytest.raises(SystemExit, match=f"--gym-id Toy-v0 {message}.*wrap it"):
        train(*task(**spaces))
    assert not any(tmp_path.iterdir())
