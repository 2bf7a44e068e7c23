"""A heater, a stirred reactor and a flash drum, with the streams and the mass balance checked inside jit."""

import jax
import jax.numpy as jnp
import optax

import gradguard as gg

START = {"k0": 1e6, "E_over_R": 5000.0, "V": 10.0, "T": 350.0, "split": 0.3}
REACTOR = ("k0", "E_over_R", "V")


def stream(name, flow, concentration, temperature):
    checked = gg.check_range({"flow": jnp.asarray(flow), "concentration": jnp.asarray(concentration)}, 0, name=name)
    return checked | {"T": gg.check_range(temperature, 0, 1000, name=f"{name}['T']")}


def conversion(k0, E_over_R, V, T, F):
    rate = k0 * jnp.exp(-E_over_R / T) * V / F
    return rate / (1 + rate)


def objective(params):
    split = params["split"]
    hot = stream("feed", 1.0, 1.0, params["T"])
    left = hot["concentration"] * (1 - conversion(*(params[name] for name in REACTOR), hot["T"], hot["flow"]))
    liquid = stream("liquid", hot["flow"] * (1 - split), 0.9 * left / (1 - split + 1e-10), hot["T"])
    vapour = stream("vapour", hot["flow"] * split, 0.1 * left, hot["T"])
    liquid = gg.check_balance(liquid, hot["flow"], [liquid["flow"], vapour["flow"]])
    return 0.1 * (hot["T"] - 300) ** 2 - liquid["flow"] * liquid["concentration"]


def main():
    jax.config.update("jax_enable_x64", True)
    cases = {f"T={T}, F={F}": {"T": T, "F": F} for T, F in ((350, 1), (350, 0.01), (250, 1), (500, 1))}
    reactor = gg.sweep(conversion, scenarios=cases, fixed={name: START[name] for name in REACTOR}, wrt=REACTOR)
    for label, value, norm in zip(cases, reactor.values, reactor.norms):
        print(f"{label}: X = {value:.4f}, gradient norm {norm:.2e}")

    grad = jax.jit(gg.checked_grad(objective))
    print("Gradient:", ", ".join(f"{grad(START)[name]:.2e}" for name in START), "\n")
    gg.explain(objective)(START).show()

    optimizer, params = optax.adam(0.1), START
    state = optimizer.init(params)
    for step in range(20):
        updates, state = optimizer.update(grad(params), state)
        params = optax.apply_updates(params, updates)
        if step % 5 == 0:
            print(f"Step {step}: {objective(params):.4f}")
    print("After 20 steps:", ", ".join(f"{params[name]:.4f}" for name in START), "\n")

    try:
        grad(START | {"split": 1.2})
        gg.wait()
    except gg.GradientError as error:
        print("With split = 1.2:", error.report.findings[0].title)


if __name__ == "__main__":
    main()
