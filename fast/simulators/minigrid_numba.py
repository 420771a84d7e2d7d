"""MiniGrid's rules and its symbolic view as Numba kernels. The layouts come from each task's own Python generator.

A grid is [height, width, 3]: each cell's object, colour and state, as MiniGrid encodes them. An agent is a row of
integers: where it stands and faces, what it holds, and the two cells that end a Memory episode.
"""

from functools import partial
from itertools import chain
from typing import Any

import gymnasium as gym
import numba
import numpy as np
from minigrid.core import world_object
from minigrid.core.grid import Grid
from minigrid.envs import MemoryEnv

from rightnet.fast.kernels import numba_common
from rightnet.fast.stock import is_stock

from .batches import Array, Simulator
from .shipped import added_wrappers

Layout = tuple[Array, Array]  # a grid and an agent

X, Y, FACING, HELD, HELD_COLOUR, SUCCESS_X, SUCCESS_Y, FAILURE_X, FAILURE_Y = AGENT_FIELDS = range(9)
UNSEEN, EMPTY, WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA = range(10)
OPEN, CLOSED, LOCKED = range(3)
LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)
GREY = 5
HEADINGS = (1, 0), (0, 1), (-1, 0), (0, -1)
MAX_LAYOUTS = 1024  # the registered Memory tasks have at most 396
THINGS = "Wall", "Floor", "Door", "Key", "Ball", "Goal", "Lava"  # the classes whose rules the kernels repeat


def supports(env: Any) -> bool:
    """Whether all that is added to the task is the script's wrapper that picks out the symbolic image."""
    added = added_wrappers(env)
    if [type(layer) for layer in added] != [gym.wrappers.TransformObservation]:
        return False
    if not getattr(added[0].func, "__qualname__", "").startswith("make_minigrid.") or not is_stock(added[0].func):
        return False
    if getattr(env.unwrapped, "obstacle_type", world_object.Lava) not in (world_object.Lava, world_object.Wall):
        return False
    obs = env.unwrapped.observation_space.sample()
    return env.observation_space.shape == obs["image"].shape and added[0].func(obs) is obs["image"]


class Batch(Simulator):
    @staticmethod
    def other_rules() -> list[type]:
        return [Grid, *(getattr(world_object, name) for name in THINGS)]

    def __init__(self, vector: gym.vector.SyncVectorEnv) -> None:
        super().__init__(vector)
        env, n = self.tasks[0], self.num_envs
        self.time_limit, self.max_steps = min(self.time_limit, env.max_steps), float(env.max_steps)
        self.memory, self.view, self.see_through = type(env) is MemoryEnv, env.agent_view_size, env.see_through_walls
        self.grids = np.zeros((n, env.height, env.width, 3), np.uint8)
        self.agents = np.zeros((n, len(AGENT_FIELDS)), np.int64)
        self.layouts: dict[tuple[int, ...], Layout] = {}

    def begin(self, index: int, seed: int | None) -> None:
        env = self.tasks[index]
        gym.Env.reset(env, seed=seed)  # this only seeds
        self.grids[index], self.agents[index] = self.memory_layout(env) if self.memory else generate(env)

    def memory_layout(self, env: Any) -> Layout:
        """Memory has short episodes and few layouts, so each is built once, then found by the draws that made it."""
        bits = env.np_random.bit_generator
        before, draws = bits.state, memory_draws(env)
        if draws in self.layouts:
            return self.layouts[draws]
        after, bits.state = bits.state, before
        layout = generate(env)
        if bits.state == after and len(self.layouts) < MAX_LAYOUTS:  # the generator drew just as much as we did
            self.layouts[draws] = layout
        return layout

    def advance(self, actions: Array) -> tuple[Array, Array]:
        actions = actions.astype(np.int64, casting="safe", copy=False)
        return step_all(self.grids, self.agents, actions, self.steps, self.max_steps, self.memory)

    def observe(self) -> Array:
        views = view_all(self.grids, self.agents, self.view, bool(self.see_through))
        return views.astype(self.observation_space.dtype, copy=False)


def generate(env: Any) -> Layout:
    """What `env.reset` does, less the observation, which would take longer than the layout."""
    env.agent_pos, env.agent_dir = (-1, -1), -1
    env._gen_grid(env.width, env.height)
    cells = bytes(chain.from_iterable([cell.encode() if cell else (EMPTY, 0, 0) for cell in env.grid.grid]))
    ends = (*env.success_pos, *env.failure_pos) if type(env) is MemoryEnv else (-1, -1, -1, -1)
    agent = np.array([*env.agent_pos, env.agent_dir, EMPTY, 0, *ends])
    return np.frombuffer(cells, np.uint8).reshape(env.height, env.width, 3), agent


def memory_draws(env: Any) -> tuple[int, ...]:
    """Draw what Memory's generator would: the hallway's end, the agent's place, the cue, and the choices' order."""
    draw = env.np_random.integers
    hallway_end = draw(4, env.width - 2) if env.random_length else env.width - 3
    return hallway_end, draw(1, hallway_end + 1), draw(0, 2), draw(0, 2)


kernel = partial(numba_common.kernel, exact=True)  # a fused multiply-add would change the rewards' bits


@numba.njit(forceinline=True)
def cell_at(grid: Array, x: int, y: int) -> tuple[int, int, int]:
    """Beyond the grid, all is wall."""
    if 0 <= y < grid.shape[0] and 0 <= x < grid.shape[1]:
        return grid[y, x, 0], grid[y, x, 1], grid[y, x, 2]
    return WALL, GREY, 0


@numba.njit(forceinline=True)
def opaque(kind: int, state: int) -> bool:
    return kind == WALL or (kind == DOOR and state != OPEN)


@numba.njit
def act(grid: Array, agent: Array, action: int) -> tuple[bool, bool]:
    """Apply one action. Returns whether the agent stepped onto the goal, and whether into lava."""
    dx, dy = HEADINGS[agent[FACING]]
    x, y = agent[X] + dx, agent[Y] + dy
    kind, colour, state = cell_at(grid, x, y)
    if action in (LEFT, RIGHT):
        agent[FACING] = (agent[FACING] + (1 if action == RIGHT else 3)) % 4
    elif action == FORWARD and not opaque(kind, state) and kind not in (KEY, BALL):
        agent[X], agent[Y] = x, y
        return kind == GOAL, kind == LAVA
    elif (action == PICK_UP and kind in (KEY, BALL) and agent[HELD] == EMPTY) or (action == DROP and kind == EMPTY):
        grid[y, x, 0], grid[y, x, 1] = agent[HELD], agent[HELD_COLOUR]  # the hand and the cell swap contents
        agent[HELD], agent[HELD_COLOUR] = kind, colour
    elif action == TOGGLE and kind == DOOR and (state != LOCKED or (agent[HELD], agent[HELD_COLOUR]) == (KEY, colour)):
        grid[y, x, 2] = CLOSED if state == OPEN else OPEN
    return False, False


@kernel
def step_all(
    grids: Array, agents: Array, actions: Array, steps: Array, max_steps: float, memory: bool
) -> tuple[Array, Array]:
    """The rewards and terminations. `steps` counts those before this one."""
    for action in actions:
        if not LEFT <= action <= DONE:
            raise ValueError("MiniGrid's actions are 0 to 6")
    rewards, terminated = np.empty(len(agents), np.float64), np.empty(len(agents), np.bool_)
    for n in range(len(agents)):
        agent = agents[n]
        won, lost = act(grids[n], agent, TOGGLE if memory and actions[n] == PICK_UP else actions[n])
        won |= agent[X] == agent[SUCCESS_X] and agent[Y] == agent[SUCCESS_Y]
        lost |= agent[X] == agent[FAILURE_X] and agent[Y] == agent[FAILURE_Y]
        rewards[n] = 1 - 0.9 * ((steps[n] + 1) / max_steps) if won else 0.0
        terminated[n] = won or lost
    return rewards, terminated


@numba.njit
def look(grid: Array, agent: Array, view: Array) -> None:
    """Fill `view` [column, row, 3] with the cells ahead. The agent is midway along the last row, facing the first."""
    size = len(view)
    dx, dy = HEADINGS[agent[FACING]]
    for i in range(size):
        for j in range(size):
            ahead, right = size - 1 - j, i - size // 2
            x, y = agent[X] + ahead * dx - right * dy, agent[Y] + ahead * dy + right * dx
            view[i, j, 0], view[i, j, 1], view[i, j, 2] = cell_at(grid, x, y)


@numba.njit(forceinline=True)
def shine(view: Array, lit: Array, i: int, j: int, beside: int) -> None:
    """A lit, clear cell lights the one beside it, and the cells ahead of both."""
    if lit[i, j] and not opaque(view[i, j, 0], view[i, j, 2]):
        lit[beside, j] = True
        if j > 0:
            lit[i, j - 1] = lit[beside, j - 1] = True


@numba.njit
def occlude(view: Array) -> None:
    """Blank what walls and shut doors hide. Light leaves the agent row by row, spreading right and then left."""
    size = len(view)
    lit = np.zeros((size, size), np.bool_)
    lit[size // 2, size - 1] = True
    for j in range(size - 1, -1, -1):
        for i in range(size - 1):
            shine(view, lit, i, j, i + 1)
        for i in range(size - 1, 0, -1):
            shine(view, lit, i, j, i - 1)
        for i in range(size):
            if not lit[i, j]:
                view[i, j, 0], view[i, j, 1], view[i, j, 2] = UNSEEN, 0, 0


@kernel
def view_all(grids: Array, agents: Array, size: int, see_through: bool) -> Array:
    """Every agent's observation. Its own cell shows what it holds."""
    views = np.empty((len(agents), size, size, 3), np.int64)
    for n in range(len(agents)):
        look(grids[n], agents[n], views[n])
        if not see_through:
            occlude(views[n])
        own = views[n, size // 2, size - 1]
        own[0], own[1], own[2] = agents[n, HELD], agents[n, HELD_COLOUR], 0
    return views
