"""A real `llama-server` on loopback, serving a GPT-2 that is written here as a GGUF file."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import gguf

PARTS = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def write_gguf(model, tokenizer, path):
    config, writer = model.config, gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    tokens += [f"<unused{index}>" for index in range(len(tokens), config.vocab_size)]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    kinds[tokenizer.eos_token_id] = gguf.TokenType.CONTROL
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)

    for name, tensor in model.transformer.named_parameters():
        *module, kind = name.split(".")
        block = f"blk.{module[1]}." if module[0] == "h" else ""
        part = PARTS[".".join(module[2:] if block else module)]
        values = tensor.T if block and tensor.ndim == 2 else tensor  # Conv1D is stored transposed.
        writer.add_tensor(f"{block}{part}.{kind}", values.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(path, window, slots=2):
    """Yields the URL. The cache is float32, so that what differs is not rounding."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} --threads 1 --parallel {slots} "
        f"--ctx-size {slots * window} --cache-type-k f32 --cache-type-v f32 "
        "--flash-attn off --jinja"
    )
    log = path.with_suffix(".log")
    with log.open("w") as sink:
        server = subprocess.Popen(
            ["llama-server", "--model", path, *flags.split()], stdout=sink, stderr=sink
        )
    try:
        deadline, ready = time.monotonic() + 60, False
        while not ready:
            assert server.poll() is None, log.read_text()[-2000:]
            assert time.monotonic() < deadline, "llama-server did not start"
            time.sleep(0.05)
            with suppress(OSError):
                ready = (
                    build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health").read()
                )
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()
