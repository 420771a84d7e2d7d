"""What the agent is shown and paid, against toy environments and each suite's own plain one."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from platforms import needs
from tiny_runs import make_envs
from toy_envs import Counter, register

from rightnet.plumbing.registry import find_task

COUNTER = ["--gym-id", "toy_envs:Counter-v0"]
RAW = ["--no-norm-obs", "--no-norm-reward"]


def step(envs, action=0):
    return envs.step(torch.full((envs.args.num_envs, 1), action))


def seen(envs):
    return envs.obs["vector"][0].tolist()


def first_seed(envs):
    return envs.vector.envs[0].unwrapped.np_random_seed


def test_no_step_leads_from_one_episode_into_the_next():
    envs = make_envs(*COUNTER, *RAW)
    history = [(envs.obs["vector"], envs.starts, *step(envs)[:3]) for _ in range(7)]
    obs, starts, rewards, dones, cut_off = (torch.stack(column)[:, 0].tolist() for column in zip(*history))
    assert obs == [[t, 100 + t] for t in (0, 1, 2, 0, 1, 2, 0)]  # though the environment reuses its buffer
    assert (starts, dones) == ([1, 0, 0, 1, 0, 0, 1], [0, 0, 1, 0, 0, 1, 0])
    assert rewards == [1] * 7 and not any(cut_off)
    assert envs.ended == {"charts/episodic_return": [3] * 4, "charts/episodic_length": [3] * 4}


def test_only_the_environment_that_ended_is_reset():
    envs = make_envs(*COUNTER, *RAW)
    envs.vector.envs[1].unwrapped.length = 2
    step(envs), step(envs)
    assert envs.obs["vector"][:, 0].tolist() == [2, 0] and envs.starts.tolist() == [False, True]
    assert list(envs.recent_returns) == [2]


def test_a_time_limit_hands_over_the_final_observation_in_its_own_stack():
    envs = make_envs(*COUNTER, *RAW, "--max-episode-steps", 2, "--frame-stack", 3)
    assert step(envs)[3] is None
    assert seen(envs) == [0, 0, 0, 100, 1, 101]
    _, done, cut_off, final = step(envs)
    assert done.all() and cut_off.all()
    assert final["vector"][0].tolist() == [0, 100, 1, 101, 2, 102]
    assert seen(envs) == [0, 0, 0, 0, 0, 100]


def test_an_episode_that_ends_on_its_time_limit_is_not_cut_off():
    envs = make_envs(*COUNTER, "--max-episode-steps", 3)
    _, done, cut_off, final = [step(envs) for _ in range(3)][-1]
    assert done.all() and not cut_off.any() and final is None


@pytest.mark.parametrize("ending", [["--env-kwargs", '{"length": 3}'], ["--env-kwargs", '{"length": 9}']])
def test_normalisers_count_real_steps_and_keep_features_apart(ending):
    envs = make_envs(*COUNTER, *ending, "--max-episode-steps", 3, "--gamma", 0.5)
    rewards = [step(envs)[0][0].item() for _ in range(7)]
    stats = envs.observer.stats  # each of two environments has shown t = 0, 1, 2, 0, 1, 2, 0, 1
    assert (stats.count.tolist(), envs.return_stats.count) == ([16, 16], 14)
    assert stats.mean == pytest.approx([7 / 8, 100 + 7 / 8], abs=1e-3)
    assert seen(envs)[0] == pytest.approx((1 - 7 / 8) / (11 / 8 - 49 / 64) ** 0.5, abs=1e-3)
    assert rewards[-1] == pytest.approx(1 / np.std([1, 1.5, 1.75, 1, 1.5, 1.75, 1]), rel=1e-3)


def test_a_frozen_normaliser_stays_as_it_is():
    envs = make_envs(*COUNTER)
    envs.observer.frozen, before = True, envs.observer.stats.state_dict()
    step(envs)
    assert envs.observer.stats.state_dict() == before


def test_the_score_is_raw_whatever_the_agent_learns_from():
    envs = make_envs(*COUNTER, "--env-kwargs", '{"reward": -7}', "--clip-rewards", "--no-norm-reward")
    assert [step(envs)[0][0].item() for _ in range(3)] == [-1, -1, -1]
    assert envs.ended["charts/episodic_return"] == [-21, -21] and envs.ended["charts/clipped_return"] == [-3, -3]


@pytest.mark.parametrize(
    "gym_id, hidden",
    [
        ("CartPole-v1", []),
        ("CartPole-v1", [1, 3]),
        pytest.param("LunarLander-v3", [2, 3, 5], marks=needs("Box2D")),
        ("Hopper-v4", []),
        ("Hopper-v5", [0]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_observations_and_rewards_are_the_plain_environments_but_for_the_mask(gym_id, hidden):
    envs, plain = make_envs("--gym-id", gym_id, *RAW, "--masked-indices", *hidden), gym.make(gym_id)
    plain.reset(seed=first_seed(envs))
    action = np.ones(3, np.float32) if "Hopper" in gym_id else 1
    for _ in range(4):
        reward = envs.step(torch.tensor(np.tile(action, (2, 1))))[0]
        expected, expected_reward, *_ = plain.step(action)
        expected[hidden] = 0
        assert seen(envs) == pytest.approx(expected) and reward[0].item() == pytest.approx(expected_reward)


def test_environments_and_neighbouring_seeds_share_no_episode():
    firsts = [make_envs(*RAW, "--seed", seed).obs["vector"] for seed in (1, 2)]
    assert len(torch.cat(firsts).unique(dim=0)) == 4


@pytest.mark.parametrize(
    "gym_id, suite",
    [
        ("ALE/Pong-v5", "atari"),
        ("PongNoFrameskip-v4", "atari"),
        ("HalfCheetah-v4", "mujoco"),
        ("MiniGrid-DoorKey-8x8-v0", "minigrid"),
        pytest.param("LunarLander-v3", "box2d", marks=needs("Box2D")),
        pytest.param("BipedalWalker-v3", "box2d", marks=needs("Box2D")),
        pytest.param("CarRacing-v3", "other", marks=needs("Box2D")),
        ("TMaze-v0", "other"),
    ],
)
def test_suites(gym_id, suite):
    assert find_task(gym_id)[1] == suite


def test_a_name_does_not_make_a_suite(monkeypatch):
    name = "ALE/MiniGrid-HopperNoFrameskip-v4"
    monkeypatch.setitem(gym.registry, name, gym.registry[register(monkeypatch, Counter)])
    assert find_task(name)[1] == "other"


# ------------------------------------------------------ Atari ------------------------------------------------------


def atari(gym_id, *flags):
    return make_envs("--gym-id", gym_id, "--num-envs", 1, *flags)


def shrink(screen):
    """210×160 → 84×84 by exact area averaging."""
    return screen.repeat(2, 0).repeat(21, 1).reshape(84, 5, 84, 40).mean((1, 3))


@pytest.mark.parametrize("gym_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_an_atari_step_is_four_frames_with_the_last_two_pooled(gym_id):
    envs = atari(gym_id, "--noop-max", 0, "--sticky-actions", 0)
    plain = ale_py.AtariEnv("pong", obs_type="grayscale", frameskip=1, repeat_action_probability=0)
    plain.reset(seed=0)
    plain.step(1)  # a game begins with one frame of FIRE
    pooling_mattered = False
    for t in range(1, 41):
        step(envs, action := 2 + t // 3 % 2)
        *_, third, fourth = (plain.step(action)[0] for _ in range(4))
        frame = envs.obs["image0"][0, ..., 0]
        assert frame.dtype == torch.uint8 and envs.info["episode_frame_number"] == 1 + 4 * t
        assert np.abs(frame.numpy() - shrink(np.maximum(third, fourth))).max() <= 1
        pooling_mattered |= np.abs(frame.numpy() - shrink(fourth)).max() > 20
    assert pooling_mattered


def test_sticky_actions_follow_the_id_unless_given():
    def frames(*flags):
        envs = atari(*flags, "--noop-max", 0)
        return torch.stack([step(envs, 2 + t % 2) and envs.obs["image0"] for t in range(40)])

    sticky, exact = frames("ALE/Pong-v5"), frames("PongNoFrameskip-v4")
    assert not torch.equal(sticky, exact)
    assert torch.equal(frames("ALE/Pong-v5", "--sticky-actions", 0), exact)
    assert torch.equal(frames("PongNoFrameskip-v4", "--sticky-actions", 0.25), sticky)


def test_games_begin_after_idle_frames_unless_told_not_to():
    def first_frames(*flags):
        return atari("ALE/Freeway-v5", "--num-envs", 3, *flags).info["episode_frame_number"].tolist()

    assert first_frames("--noop-max", 0) == [0, 0, 0]
    assert len(set(idle := first_frames())) > 1 and max(idle) < 30


def test_the_atari_time_limit_counts_agent_steps_and_the_stack_starts_anew():
    envs = atari("ALE/Breakout-v5", "--max-episode-steps", 5, "--frame-stack", 4)
    for _ in range(2):
        assert envs.obs["image0"].flatten(0, 2).any(0).tolist() == [False, False, False, True]
        assert not any(step(envs, 1)[1] for _ in range(4))
        before = envs.obs["image0"]
        _, done, cut_off, final = step(envs, 1)
        assert done and cut_off and torch.equal(final["image0"][..., :3], before[..., 1:])
    assert envs.ended["charts/episodic_length"] == [5, 5]


def test_the_atari_time_limit_can_be_lifted():
    assert not step(atari("ALE/Breakout-v5", "--max-episode-steps", "1e9"))[1]


def play_a_game(envs):
    """Play at random until the game is over. Returns the lives at each episode's start, and the rewards learned."""
    rng, lives, rewards = np.random.default_rng(0), [], []
    while not envs.episodes:
        lives += envs.info["lives"].tolist() if envs.starts else []
        rewards.append(step(envs, rng.integers(envs.action_space.n))[0].item())
    return lives, rewards


def test_a_lost_life_ends_the_episode_but_not_the_game():
    envs, whole = atari("ALE/Breakout-v5", "--seed", 3), atari("ALE/Breakout-v5", "--seed", 3, "--no-episodic-life")
    lives, rewards = play_a_game(envs)
    assert lives == [5, 4, 3, 2, 1] and envs.info["lives"] == 5
    assert play_a_game(whole) == ([5], rewards)
    assert envs.ended["charts/episodic_return"] == [sum(rewards)] and envs.ended["charts/episodic_length"] == [
        len(rewards)
    ]
    assert len(by_life := envs.ended["charts/life_return"]) == 5 and sum(by_life) == sum(rewards) > 0


def test_aliens_score_is_not_the_clipped_reward():
    envs = atari("ALE/Alien-v5")
    _, rewards = play_a_game(envs)
    assert set(rewards) == {0, 1} and envs.ended["charts/clipped_return"] == [sum(rewards)]
    assert envs.recent_returns[0] >= 10 * sum(rewards)  # an egg, the least that scores, is worth 10


# ----------------------------------------------------- MiniGrid -----------------------------------------------------

MEMORY = "MiniGrid-MemoryS11-v0"


@pytest.mark.parametrize("flags, view", [([], 7), (["--agent-view-size", 3], 3)])
def test_minigrid_symbols_are_its_own_view_one_hot(flags, view):
    envs, plain = make_envs("--gym-id", MEMORY, *RAW, *flags), gym.make(MEMORY, agent_view_size=view)
    plain.reset(seed=first_seed(envs))
    for action in (0, 0, 2, 1):
        step(envs, action)
        cells = envs.obs["vector"][0].reshape(view, view, 20)
        decoded = torch.stack([part.argmax(-1) for part in cells.split([11, 6, 3], -1)], -1)
        assert decoded.tolist() == plain.step(action)[0]["image"].tolist() and cells.sum() == 3 * view**2


@pytest.mark.parametrize("view", [3, 7])
def test_minigrid_pixels_are_its_own_partial_view(view):
    from minigrid.wrappers import RGBImgPartialObsWrapper

    envs = make_envs("--gym-id", MEMORY, "--minigrid-obs", "pixels", "--agent-view-size", view)
    plain = RGBImgPartialObsWrapper(gym.make(MEMORY, agent_view_size=view), tile_size=84 // view)
    np.testing.assert_array_equal(envs.obs["image0"][0], plain.reset(seed=first_seed(envs))[0]["image"])


def test_minigrid_pixels_are_84_wide_for_a_view_that_does_not_divide_it():
    envs = make_envs("--gym-id", MEMORY, "--minigrid-obs", "pixels", "--agent-view-size", 5)
    assert envs.obs["image0"].shape == (2, 84, 84, 3)


@pytest.mark.parametrize(
    ("flags", "limit", "scale"),
    [
        (["--max-episode-steps", 10], 10, 100),  # the task's own limit is 100
        (["--max-episode-steps", 120], 120, 120),
        (["--env-kwargs", '{"max_steps": 10}'], 10, 10),
    ],
)
def test_only_minigrids_own_limit_changes_its_reward(flags, limit, scale):
    envs = make_envs("--gym-id", "MiniGrid-Empty-5x5-v0", *RAW, *flags)
    rewards = [step(envs, action)[0][0].item() for action in (2, 2, 1, 2, 2)]
    assert rewards == pytest.approx([0, 0, 0, 0, 1 - 0.9 * 5 / scale])
    assert [step(envs)[2][0].item() for _ in range(limit)] == [False] * (limit - 1) + [True]


class Blinker(Counter):
    """A grey picture of 2 × 2 pixels, one of which is 100 + 10 t."""

    observation_space = gym.spaces.Box(0, 255, (2, 2), np.uint8)

    def show(self):
        return np.array([[100 + 10 * self.t, 50], [50, 255]], np.uint8)


def test_normalised_images_show_only_what_moves(monkeypatch):
    flags = ["--gym-id", register(monkeypatch, Blinker), "--norm-images", "--frame-stack", 2]
    envs = make_envs(*flags)
    step(envs), step(envs)  # the pixel was 100, 110 and 120: its variance is 200/3, and the picture's a quarter of that
    newest = torch.tensor([[10 / (50 / 3) ** 0.5, 0], [0, 0]])
    torch.testing.assert_close(envs.obs["image0"][0, ..., 1], newest, atol=0.05, rtol=0)
    assert envs.obs["image0"][0, 0, 0, 0].item() == pytest.approx(5 / (25 / 4) ** 0.5, abs=0.15)

    other = make_envs(*flags)
    other.load_state_dict(envs.state_dict())
    other.observer.frozen = True
    other.reset()
    torch.testing.assert_close(other.obs["image0"][0, ..., 1], -newest, atol=0.05, rtol=0)
    assert make_envs(*flags[:2], "--no-norm-obs").obs["image0"].flatten()[:4].tolist() == [100, 50, 50, 255]
