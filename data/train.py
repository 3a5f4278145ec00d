"""Train a specimen on the texts in udhr/ and write it as a GGUF.

    python data/train.py gemma2  # or gemma3, or gemma4

transformers does the training, so the specimens owe nothing to the engine that they test.
"""

import argparse
import io
import math
import random
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
import torch
import transformers
from tqdm import trange

HERE = Path(__file__).parent
PAD, EOS, BOS, UNKNOWN = range(4)
TURN_START, TURN_END = 4, 5
MARKERS = dict.fromkeys(["gemma2", "gemma3"], ("<start_of_turn>", "<end_of_turn>")) | {"gemma4": ("<|turn>", "<turn|>")}
NORM_OFFSET = {"gemma2": 1, "gemma3": 1, "gemma4": 0}  # a checkpoint's norm is x * (offset + w); a GGUF stores the sum
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "START{{ 'model' if turn.role == 'assistant' else turn.role }}\n"
    "{{ turn.content | trim }}END\n{% endfor %}"
    "{% if add_generation_prompt %}STARTmodel\n{% endif %}"
)
VOCABULARY, BATCH, LENGTH = 4096, 12, 128
HEAD_DIM, GLOBAL_HEAD_DIM = 32, 64  # the second is for Gemma 4
# Real Gemma norm weights lie far from their starting value. At the matrices' rate these would hardly move.
MATRIX_RATE, NORM_RATE = 3e-3, 5e-2
GAIN_DECAY = 0.07  # weight decay on each layer's norm gains. A gain may be 1 + w, so the optimizer's own would not do.
Quant = gguf.GGMLQuantizationType
QUANT = {"gemma2": Quant.Q4_0, "gemma3": Quant.Q5_0, "gemma4": Quant.Q5_0}

Tokenizer = sentencepiece.SentencePieceProcessor


def train_tokenizer(family: str, documents: list[list[str]]) -> Tokenizer:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(paragraph for document in documents for paragraph in document),
        model_writer=model, model_type="bpe", vocab_size=VOCABULARY, character_coverage=1.0, byte_fallback=True,
        normalization_rule_name="identity", add_dummy_prefix=False, remove_extra_whitespaces=False, split_digits=True,
        pad_id=PAD, eos_id=EOS, bos_id=BOS, unk_id=UNKNOWN, pad_piece="<pad>", eos_piece="<eos>", bos_piece="<bos>",
        control_symbols=list(MARKERS[family]), user_defined_symbols=["\n"], num_threads=1, minloglevel=2,
    )  # fmt: skip
    return Tokenizer(model_proto=model.getvalue())


def build(family: str) -> Any:
    shared: dict[str, Any] = {
        "vocab_size": VOCABULARY, "hidden_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": HEAD_DIM, "query_pre_attn_scalar": HEAD_DIM, "sliding_window": 32, "max_position_embeddings": 2048,
        "attn_implementation": "eager",
    }  # fmt: skip
    if family == "gemma4":
        del shared["query_pre_attn_scalar"]
        return build_gemma4(shared)
    if family == "gemma2":
        config = transformers.Gemma2Config(num_hidden_layers=4, intermediate_size=384, **shared)
        return transformers.Gemma2ForCausalLM(config)
    shared["rope_parameters"] = {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    # Every sixth layer is global, and llama.cpp needs at least one.
    return transformers.Gemma3ForCausalLM(
        transformers.Gemma3TextConfig(num_hidden_layers=6, intermediate_size=256, **shared)
    )


def build_gemma4(shared: dict[str, Any]) -> Any:
    own: dict[str, Any] = {
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
        "global_head_dim": GLOBAL_HEAD_DIM, "intermediate_size": 224, "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 30.0,
    }  # fmt: skip
    model = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**own, **shared))
    for layer in model.model.layers:  # transformers has it as a buffer, which would stay 1
        layer.layer_scalar = torch.nn.Parameter(torch.ones(1))
    return model


def example(documents: list[list[str]], tokenizer: Tokenizer) -> list[int]:
    """LENGTH ids from one paragraph onwards: as running text, or now and then as a chat that completes openings."""
    document = random.choice(documents)
    first = random.randrange(len(document))
    paragraphs = document[first:] + document[:first]
    ids = [BOS]
    if random.random() < 0.15:
        for paragraph in paragraphs[:8]:
            for role, text in ("user", paragraph[: random.randint(12, 48)].strip()), ("model", paragraph):
                ids += [TURN_START, *tokenizer.encode(f"{role}\n{text}"), TURN_END, *tokenizer.encode("\n")]
    else:
        text = "\n".join(paragraphs[:24])[random.choice([0, 0, 0, random.randrange(200)]) :]
        cut = random.randrange(60)  # a prompt may end in the middle of a token
        ids += tokenizer.encode(text[:cut]) + tokenizer.encode(text[cut:])
    return (ids + [PAD] * LENGTH)[:LENGTH]


def train(family: str, model: Any, documents: list[list[str]], tokenizer: Tokenizer, steps: int) -> None:
    norms = [weight for weight in model.parameters() if weight.ndim == 1]
    gains = [weight for weight in model.model.layers.parameters() if weight.ndim == 1]
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "lr": MATRIX_RATE}, {"params": norms, "lr": NORM_RATE, "weight_decay": 0.0}],
        betas=(0.9, 0.95),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, math.cos(math.pi / 2 * step / steps))
    )
    for _ in (progress := trange(steps, mininterval=10)):
        ids = torch.tensor([example(documents, tokenizer) for _ in range(BATCH)])
        in_user_turn = (ids == TURN_START).cumsum(1) % 2 == 1  # given, and so not learned
        loss = model(ids, labels=ids.masked_fill((ids == PAD) | in_user_turn, -100), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for weight in gains:
            weight.data -= GAIN_DECAY * schedule.get_last_lr()[1] * (NORM_OFFSET[family] + weight.data)
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)


def write_settings(writer: gguf.GGUFWriter, family: str, config: Any) -> None:
    writer.add_name(f"{family} specimen")
    writer.add_description(
        "A test model that recites the Universal Declaration of Human Rights and knows nothing else."
    )
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{QUANT[family].name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(GLOBAL_HEAD_DIM if family == "gemma4" else HEAD_DIM)
    writer.add_value_length(GLOBAL_HEAD_DIM if family == "gemma4" else HEAD_DIM)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_sliding_window(config.sliding_window)
    if family == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    elif family == "gemma4":
        writer.add_key_length_swa(HEAD_DIM)
        writer.add_value_length_swa(HEAD_DIM)
        writer.add_rope_dimension_count(GLOBAL_HEAD_DIM)
        writer.add_rope_dimension_count_swa(HEAD_DIM)
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
        rope, pairs = config.rope_parameters["full_attention"], torch.arange(GLOBAL_HEAD_DIM // 2)
        writer.add_rope_freq_base(rope["rope_theta"])
        turning = pairs < len(pairs) * rope["partial_rotary_factor"]
        writer.add_tensor("rope_freqs.weight", torch.where(turning, 1.0, 1e30).numpy())
    else:
        rope = config.rope_parameters["full_attention"]
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def write_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    def kind(token: int) -> gguf.TokenType:
        if tokenizer.is_control(token):
            return gguf.TokenType.CONTROL
        if tokenizer.is_byte(token):
            return gguf.TokenType.BYTE
        return gguf.TokenType.UNKNOWN if token == UNKNOWN else gguf.TokenType.NORMAL

    tokens = list(range(VOCABULARY))
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokenizer.id_to_piece(tokens))
    writer.add_token_scores(tokenizer.get_score(tokens))
    writer.add_token_types([kind(token) for token in tokens])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_unk_token_id(UNKNOWN)
    writer.add_pad_token_id(PAD)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(False)
    start, end = tokenizer.id_to_piece([TURN_START, TURN_END])
    writer.add_chat_template(CHAT_TEMPLATE.replace("START", start).replace("END", end))


def write(path: Path, family: str, model: Any, tokenizer: Tokenizer) -> None:
    writer = gguf.GGUFWriter(path, family)
    write_settings(writer, family, model.config)
    write_tokenizer(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], model.config.num_hidden_layers)
    for source, weight in model.named_parameters():
        name, values = names.get_name(source, try_suffixes=[".weight"]), weight.detach().numpy()
        assert name is not None
        if values.ndim == 1:
            writer.add_tensor(name.removesuffix(".weight") + ".weight", values + NORM_OFFSET[family])
        else:
            quant = Quant.Q8_0 if name == "token_embd.weight" else QUANT[family]
            writer.add_tensor(name, gguf.quantize(values, quant), raw_dtype=quant)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a specimen and write it beside this script.")
    parser.add_argument("family", choices=QUANT)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)  # the order of summation, and so the result, depends on the thread count
    documents = [path.read_text("utf-8").splitlines() for path in sorted(HERE.glob("udhr/*.txt"))]
    tokenizer = train_tokenizer(options.family, documents)
    model = build(options.family)
    train(options.family, model, documents, tokenizer, options.steps)
    write(HERE / f"{options.family}.gguf", options.family, model, tokenizer)


if __name__ == "__main__":
    main()
