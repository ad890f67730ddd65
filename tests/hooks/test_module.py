"""hooks, and what they rely on that is private to torch."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from cache_dit import hooks
from cache_dit.hooks import HookOrder


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([Double(), Double()])

    def forward(self, x):
        return self.parts[1](self.parts[0](x)) + 1


class Double(nn.Module):
    def forward(self, x):
        return 2 * x


ONE = torch.ones(())


def negated(call):
    return -call()


@pytest.fixture
def graphs():
    """Each graph's length, at each of its runs. `.backend` makes them."""

    class Runs(list):
        def backend(self, graph, inputs):
            return lambda *args: self.append(sum(n.op == "call_function" for n in graph.graph.nodes)) or graph(*args)

    torch.compiler.reset()
    return Runs()


def test_a_hook_comes_before_hooks_and_leaves_no_trace():
    net, hooked = Net(), []
    net.register_forward_pre_hook(lambda *_: hooked.append(True))
    before = set(vars(net))
    with pytest.raises(KeyError), hooks.scoped(HookOrder.STEPS, {net: lambda call: call.arguments["x"]}):
        assert net(ONE) == 1 and not hooked
        raise KeyError
    assert set(vars(net)) == before and net(ONE) == 5 and hooked


@pytest.mark.parametrize(
    "orders", [list(HookOrder), list(HookOrder)[::-1], sorted(HookOrder, key=lambda order: order.name)]
)
def test_layers_meet_a_call_in_one_order(orders):
    net, met = Net(), []
    for order in orders:
        hooks.attach(net, order, lambda call, order=order: met.append(order) or call())
    assert net(ONE) == 5 and met == sorted(HookOrder)


def test_a_scoped_handler_is_its_threads_own_and_none_hides_a_standing_one():
    net = Net()
    hooks.attach(net, HookOrder.STEPS, negated)
    with hooks.scoped(HookOrder.STEPS, {net: None}), ThreadPoolExecutor(1) as pool:
        assert (net(ONE), pool.submit(net, ONE).result()) == (5, -5)
    assert net(ONE) == -5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_no_hook_and_compiles_by_itself(duplicate, graphs):
    net = Net()
    hooks.attach(net, HookOrder.STEPS, negated)
    twin = duplicate(net)
    twin.compile(backend=graphs.backend)
    assert (twin(ONE), net(ONE), graphs) == (5, -5, [3])


def compiled(net, way, graphs):
    if way == "wrapped":
        return torch.compile(net, backend=graphs.backend, fullgraph=True)
    net.compile(backend=graphs.backend, fullgraph=True)
    return net


each_way = pytest.mark.parametrize("way", ["wrapped", "in place"])


@each_way
def test_a_standing_hook_stays_outside_the_graph_and_may_skip_it(way, graphs):
    net, answers = Net(), iter([negated, lambda call: 0, negated])
    hooks.attach(net, HookOrder.STEPS, lambda call: next(answers)(call))
    model = compiled(net, way, graphs)
    assert [model(ONE) for _ in range(3)] == [-5, 0, -5] and graphs == [3, 3]
    hooks.detach(net, HookOrder.STEPS)
    assert model(ONE) == 5 and graphs == [3, 3, 3]


@each_way
@pytest.mark.parametrize("apart", [False, True])
def test_a_graph_is_set_aside_while_there_are_hooks_inside_it(way, apart, graphs):
    net = Net()
    model, handlers = compiled(net, way, graphs), {net.parts[0]: negated}
    with hooks.bypass_graphs(model, handlers), hooks.scoped(HookOrder.BLOCKS, handlers):
        with hooks.compile_separately(handlers if apart else ()):
            assert model(ONE) == -3 and graphs == [1] * apart
        assert not hooks.is_compiled(model)
    assert hooks.is_compiled(model) and model(ONE) == 5 and graphs[-1] == 3
