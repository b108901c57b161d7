"""A language model's trainer. Only its network and its texts differ from other trainers'."""

from rlpipe.config.language import FinetuneGRPO, LanguagePipeline, PretrainSFT
from rlpipe.language.corpus import read_corpus
from rlpipe.language.model import from_source, load_model
from rlpipe.language.objective import AccumulatedGradients, TextJob
from rlpipe.language.tokens import prompt_ids
from rlpipe.seeds import derive_seed
from rlpipe.training.build import assemble, make_loss
from rlpipe.training.compute.plan import plan_for_a_model
from rlpipe.training.inputs import Inputs
from rlpipe.training.trainer import Trainer


def build_trainer(
    pipeline: LanguagePipeline, section: PretrainSFT | FinetuneGRPO, inputs: Inputs
) -> Trainer:
    runtime, lines = plan_for_a_model(pipeline.runtime, inputs.runtime), read_corpus(inputs.dataset)
    with runtime.applied(derive_seed(pipeline.seed, section.stage, "torch")) as context:
        most = pipeline.env.max_new_tokens
        if inputs.start:
            model = load_model(inputs.start, algorithm=section.algorithm, max_new_tokens=most)
        else:
            model = from_source(pipeline.network, section.algorithm, most)
        prompt_ids(model, [line.prompt for line in lines])  # none may turn out too long later
        loss = make_loss(TextJob(pipeline, section, model, lines, runtime))
        return assemble(loss, AccumulatedGradients(loss), section, context, {})
