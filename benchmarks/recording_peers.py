"""Other ways to read a few layers of a Llama-like model, each in its fastest documented form.

Each takes a model and gives `read(ids, reduce)`, which returns `reduce` of each layer's state.
"""

from contextlib import ExitStack, suppress

LAYERS = [1, 8, 16]


class Stop(Exception):
    pass


def hooks(model, tokenizer):
    def read(ids, reduce):
        results = []

        def keep(block, args, output):
            results.append(reduce(output))
            if len(results) == len(LAYERS):
                raise Stop

        with ExitStack() as handles, suppress(Stop):
            for layer in LAYERS:
                handles.enter_context(model.model.layers[layer - 1].register_forward_hook(keep))
            model.model(ids.to(model.device), use_cache=False)
        return results

    return read


def nnsight(model, tokenizer):
    import nnsight

    wrapped = nnsight.NNsight(model)

    def read(ids, reduce):
        results = []
        with wrapped.trace(ids.to(model.device), use_cache=False) as tracer:
            for layer in LAYERS:
                results.append(reduce(wrapped.model.layers[layer - 1].output))
            tracer.stop()
        return results

    return read


def hidden_states(model, tokenizer):
    """The decoder alone, asked for just these layers."""

    def read(ids, reduce):
        output = model.model(ids.to(model.device), output_hidden_states=LAYERS, use_cache=False)
        return [reduce(output.hidden_states[layer]) for layer in LAYERS]

    return read


def hidden_states_and_logits(model, tokenizer):
    """The usual call, which the paper's code makes too."""

    def read(ids, reduce):
        output = model(ids.to(model.device), output_hidden_states=True, use_cache=False)
        return [reduce(output.hidden_states[layer]) for layer in LAYERS]

    return read


def transformer_lens(model, tokenizer):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    bridge = build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
    names = [f"blocks.{layer - 1}.hook_out" for layer in LAYERS]

    def read(ids, reduce):
        _, cache = bridge.run_with_cache(ids, names_filter=names, stop_at_layer=LAYERS[-1])
        return [reduce(cache[name]) for name in names]

    return read


PEERS = {
    peer.__name__: peer
    for peer in (hooks, nnsight, hidden_states, hidden_states_and_logits, transformer_lens)
}
