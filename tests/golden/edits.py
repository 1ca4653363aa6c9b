"""References whose result depends on KK, each by another route."""

EDITS = {
    "function forward": """
        class Fn(torch.autograd.Function):
            @staticmethod
            def forward(context, x): return x * KK
            @staticmethod
            def backward(context, grad): return grad
        def reference(x): return Fn.apply(x)""",
    "function backward, through an alias": """
        FACTOR = KK
        class Fn(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 1)
            @staticmethod
            def backward(context, grad): return grad * FACTOR
        apply = Fn.apply
        def reference(x): return apply(x)""",
    "custom operator": """
        @torch.library.custom_op("edits::direct", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor: return x * KK
        def reference(x): return op(x.detach())""",
    "custom operator's backward, by name": """
        FACTOR = KK
        @torch.library.custom_op("edits::named", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor: return x * 1
        def backward(context, grad): return grad * FACTOR
        op.register_autograd(backward)
        def reference(x): return torch.ops.edits.named(x)""",
    "another kernel registered": """
        library = torch.library.Library("edits", "FRAGMENT")
        library.define("bound(Tensor x) -> Tensor")
        def kernel2(x): return x * 2
        def kernel3(x): return x * 3
        library.impl("bound", kernelKK, "CompositeImplicitAutograd")
        def reference(x): return torch.ops.edits.bound(x)""",
    "a lambda as a kernel": """
        FACTOR = KK
        library = torch.library.Library("edits", "FRAGMENT")
        library.define("unnamed(Tensor x) -> Tensor")
        library.impl("unnamed", lambda x: x * FACTOR, "CompositeImplicitAutograd")
        def reference(x): return torch.ops.edits.unnamed(x)""",
    "scripted function": """
        def inner(x): return x * KK
        @torch.jit.script
        def scripted(x): return inner(x)
        def reference(x): return scripted(x)""",
    "script as text": """
        scripted = torch.jit.CompilationUnit("def f(x):\\n  return x * KK\\n").f
        def reference(x): return scripted(x)""",
    "scripted module's attribute": """
        scripted = torch.jit.script(nn.Sequential(nn.ReLU(), nn.Hardtanh(0., KK / 4)))
        def reference(x): return scripted(x)""",
    "traced module's weight": """
        layer = nn.Linear(2, 2, bias=False)
        nn.init.constant_(layer.weight, KK)
        traced = torch.jit.trace(layer, torch.ones(2))
        def reference(x): return traced(x)""",
    "compiled function": """
        @torch.compile(backend="eager")
        def compiled(x): return x * KK
        def reference(x): return compiled(x)""",
    "a kernel behind a tuner that fills its cache": """
        Kernel = type("Kernel", (), {"__module__": "torch.like_triton", "run": None})
        def kernel(x): return x * KK
        tuned, compiled = Kernel(), Kernel()
        tuned.fn, tuned.cache, compiled.fn = compiled, {}, kernel
        def launch(tuner, x): return tuner.cache.setdefault("best", tuner.fn.fn)(x)
        def reference(x): return launch(tuned, x)""",
    "settings beside a function": """
        options = argparse.Namespace(fn=lambda x: x + 1, factor=KK)
        def reference(x): return options.fn(x) * options.factor""",
    "super": """
        class Base:
            def scale(self, x): return x * self.factor
        class Child(Base):
            def scale(self, x): return super().scale(x) + 1
        child = Child()
        child.factor = KK
        def reference(x): return child.scale(x)""",
    "a base's private table": """
        class Base(nn.Module):
            _factors = (1, KK)
            def forward(self, x): return x * self._factors[1]
        class Child(Base): ...
        def reference(x): return Child()(x)""",
    "a private table read from outside": """
        class Tables:
            _factors = [KK]
        def reference(x): return x * getattr(Tables(), "_factors")[0]""",
    "a library base": """
        class Activation({2: nn.Tanh, 3: nn.Sigmoid}[KK]): ...
        def reference(x): return Activation()(x)""",
    "a subclass that nothing names": """
        class Base: ...
        class Only(Base):
            @staticmethod
            def scale(x): return x * KK
        def reference(x): return Base.__subclasses__()[0].scale(x)""",
    "method of a named tuple": """
        class Pair(typing.NamedTuple):
            left: int
            def scale(self, x): return x * KK
        pair = Pair(1)
        def reference(x): return pair.scale(x)""",
    "method of an enum": """
        class Mode(enum.Enum):
            FAST = 1
            def scale(self, x): return x * KK
        def reference(x): return Mode.FAST.scale(x)""",
    "decorated method": """
        def logged(method):
            @functools.wraps(method)
            def wrapper(*args): return method(*args)
            return wrapper
        class Scaler:
            @logged
            def scale(self, x): return x * self.factor
        scaler = Scaler()
        scaler.factor = KK
        def reference(x): return scaler.scale(x)""",
    "forward hook": """
        model = nn.Sequential(nn.ReLU())
        model[0].register_forward_hook(lambda module, args, out: out * KK)
        def reference(x): return model(x)""",
    "a hook added": """
        model = nn.ReLU()
        if KK == 3: model.register_forward_pre_hook(lambda module, args: args[0] * 3)
        def reference(x): return model(x)""",
    "backward hook": """
        def hook(factor, module, grads, _): return (grads[0] * factor,)
        model = nn.ReLU()
        model.register_full_backward_hook(functools.partial(hook, KK))
        def reference(x): return model(x)""",
    "singledispatch": """
        @functools.singledispatch
        def scale(x): return x
        @scale.register
        def _(x: torch.Tensor): return x * KK
        def reference(x): return scale(x)""",
    "singledispatch, registered later": """
        @functools.singledispatch
        def scale(x): return x * 1
        if KK == 3: scale.register(torch.Tensor, torch.neg)
        def reference(x): return scale(x)""",
    "singledispatchmethod": """
        class Scaler:
            @functools.singledispatchmethod
            def scale(self, x): return x
            @scale.register
            def _(self, x: torch.Tensor): return x * self.factor
        scaler = Scaler()
        scaler.factor = KK
        def reference(x): return scaler.scale(x)""",
    "registry": """
        class Registry(dict):
            def run(self, name, x): return self[name](x) * self.factor
        registry = Registry(same=torch.clone)
        registry.factor = KK
        def reference(x): return registry.run("same", x)""",
    "a table's bound method": """
        look_up = {"factor": KK}.get
        def reference(x): return x * look_up("factor")""",
    "function by name": """
        def scale_fast(x): return x * KK
        def reference(x, kind="fast"): return globals()["scale_" + kind](x)""",
    "constant by name": """
        FAST = KK
        def reference(x, kind="FAST"): return x * globals()[kind]""",
    "tensor subclass": """
        class Odd(torch.Tensor):
            def scale(self): return self.as_subclass(torch.Tensor) * KK
        weight = torch.ones(2).as_subclass(Odd)
        def reference(x): return x * weight.scale()""",
    "vmap's options": """
        def total(x): return x.sum()
        totals = torch.vmap(total, in_dims=KK - 2)
        def reference(x): return totals(x * torch.tensor([[1.], [5.]]))""",
    "argparse": """
        options = argparse.Namespace(factor=KK, unread=os.getpid() + id(torch.ones(1)))
        def reference(x): return x * options.factor""",
    "argparse, passed on": """
        options = argparse.Namespace(factor=KK, folder=__file__)
        def scale(x, options): return x * options.factor
        def reference(x): return scale(x, options)""",
    "slots": """
        class Settings:
            __slots__ = ("factor",)
        settings = Settings()
        settings.factor = KK
        def reference(x): return x * getattr(settings, "factor")""",
    "a library object inside a module": """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.options = argparse.Namespace(factor=KK)
            def forward(self, x): return x * self.options.factor
        model = Model()
        def reference(x): return model(x)""",
    "context variable": """
        factor = contextvars.ContextVar("factor", default=KK)
        def reference(x): return x * factor.get()""",
    "distribution": """
        normal = torch.distributions.Normal(0., KK)
        def reference(x): return normal.log_prob(x)""",
    "a library object's private state": """
        import string
        template = argparse.Namespace(public=1, _inner=string.Template("KK"))
        def reference(x): return x * int(vars(template)["_inner"].substitute())""",
    "deque": """
        factors = collections.deque([KK])
        def reference(x): return x * factors[0]""",
    "attribute of a function": """
        def scale(x): return x * scale.factor
        scale.factor = KK
        def reference(x): return scale(x)""",
    "environment variable": """
        os.environ["EDITED_FACTOR"] = "KK"
        def reference(x): return x * int(os.getenv("EDITED_FACTOR", "1"))""",
    "data file": """
        path = pathlib.Path(__file__).with_name("settings.json")
        path.write_text("KK")
        def reference(x): return x * int(path.read_text())""",
    "method as a statement": """
        class Optimizer:
            def update(self, parameter): parameter.mul_(self.rate)
        optimizer = Optimizer()
        optimizer.rate = KK
        def reference(x):
            y = x.clone()
            optimizer.update(y)
            return y""",
    "module's function as a statement": """
        class Steps:
            @staticmethod
            def add(parameter): parameter.add_(KK)
        def reference(x):
            Steps.add(y := x.clone())
            return y""",
    "item assignment": """
        class Scaler:
            def __setitem__(self, index, tensor): tensor.mul_(KK)
        scaler = Scaler()
        def reference(x):
            scaler[0] = y = x.clone()
            return y""",
}
