import pytest
import torch
import transformers

from orchestrator.errors import InputError
from orchestrator.spec import DataSpec
from orchestrator.workloads.hugging_face import hugging_face_workload

SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three"]


@pytest.mark.parametrize(
    ("name", "extra", "head"),
    [
        ("llama", {"num_key_value_heads": 2}, "LlamaForCausalLM"),
        ("bert", {}, "BertForMaskedLM"),
        ("roberta", {"max_position_embeddings": 34}, "RobertaForMaskedLM"),
        ("vit", {}, "ViTForImageClassification"),
    ],
)
def test_the_task_follows_the_model(name, extra, head):
    seq_len = None if name == "roberta" else 8
    workload = hugging_face_workload(name, image_size=32, num_classes=3, seq_len=seq_len, args=SMALL | extra)
    model, (inputs, targets) = workload.model(), next(workload.batches(2, 0, 1))
    outputs = model(inputs)
    workload.loss(outputs, targets).backward()
    assert type(model).__name__ == head
    assert outputs.get("past_key_values") is None
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("config", "head"),
    [
        (
            transformers.T5Config(d_model=16, d_ff=16, d_kv=8, num_layers=1, vocab_size=99),
            "T5ForConditionalGeneration",
        ),
        (transformers.RobertaConfig(vocab_size=99, **SMALL), "RobertaForSequenceClassification"),
    ],
)
def test_the_class_is_the_one_that_the_config_names(tmp_path, config, head):
    config.architectures = [head]
    config.save_pretrained(tmp_path)
    workload = hugging_face_workload(str(tmp_path), seq_len=8, follows_config=True)
    model, (inputs, targets) = workload.model().eval(), next(workload.batches(2, 0, 1))
    inputs = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
    assert type(model).__name__ == head
    torch.testing.assert_close(workload.loss(model(**inputs), targets), model(**inputs, labels=targets).loss)


def test_a_released_run_keeps_the_class_that_it_began_with(tmp_path):
    config = transformers.RobertaConfig(architectures=["RobertaForSequenceClassification"], **SMALL)
    config.save_pretrained(tmp_path)
    assert (
        type(hugging_face_workload(str(tmp_path), follows_config=False).model()).__name__
        == "RobertaForMaskedLM"
    )


def test_experts_train_with_their_auxiliary_loss():
    args = SMALL | {"num_key_value_heads": 2, "vocab_size": 99, "router_aux_loss_coef": 0.5}
    workload = hugging_face_workload("mixtral", seq_len=8, args=args, follows_config=True)
    model, (inputs, targets) = workload.model().eval(), next(workload.batches(2, 0, 1))
    own = model(inputs, labels=targets, shift_labels=targets.contiguous())
    assert own.aux_loss > 1
    torch.testing.assert_close(workload.loss(model(inputs), targets), own.loss)


def test_the_causal_loss_is_the_librarys_own():
    workload = hugging_face_workload("gpt2", seq_len=8, args={"n_layer": 1, "n_embd": 24, "vocab_size": 99})
    model, (inputs, targets) = workload.model().eval(), next(workload.batches(2, 0, 1))
    own = model(inputs, labels=inputs).loss
    torch.testing.assert_close(workload.loss(model(inputs[:, :-1]), targets[:, :-1]), own)


def test_a_folder_brings_its_weights_and_its_tokenizer(tmp_path):
    saved = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(WORDS), **SMALL))
    saved.bfloat16().save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    (tmp_path / "story.txt").write_text("one two three " * 200)
    data = DataSpec("text", str(tmp_path / "story.txt"))
    workload = hugging_face_workload(str(tmp_path), seq_len=40, data=data, pretrained=True)

    model, (inputs, targets) = workload.model(), next(workload.batches(8, 0, 1))

    assert model.training
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    torch.testing.assert_close(model.state_dict(), saved.float().state_dict())
    assert all(parameter.untyped_storage().resizable() for parameter in model.parameters())
    assert set(targets.unique().tolist()) == {-100, 5, 6, 7}
    assert (targets >= 0).sum(1).tolist() == [6] * 8
    assert 0.6 < inputs[targets >= 0].eq(WORDS.index("[MASK]")).float().mean() < 1


def test_a_folder_with_only_a_config_reads_bytes(tmp_path):
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path)
    (tmp_path / "story.txt").write_text("abc" * 3)
    workload = hugging_face_workload(
        str(tmp_path), seq_len=6, data=DataSpec("text", str(tmp_path / "story.txt"))
    )
    assert bytes(next(workload.batches(1, 0, 1))[0][0].tolist()) == b"abcabc"


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("/no/such/folder", {}, "cannot load the config of /no/such/folder"),
        ("gpt2", {"args": {"n_layers": 1}}, "did you mean n_layer"),
        ("gpt2", {"seq_len": 4096}, "at most 1,024 tokens"),
        ("gpt2", {"task": "masked_lm"}, "set workload.task to causal_lm"),
        ("wav2vec2", {}, "write a workload class"),
        ("vit", {"data": DataSpec("text")}, "needs a language model"),
    ],
)
def test_bad_input_is_explained(name, keys, message):
    with pytest.raises(InputError, match=message):
        hugging_face_workload(name, **keys)
