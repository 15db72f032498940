"""What else a model's folder can hold that changes a run."""

from datetime import datetime
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import TEMPLATE, checkpoint
from tests.support.studies import finetune, from_folder, job_file, plan, prepared
from trunkline.base.errors import InputError
from trunkline.data.rows import ChatRows
from trunkline.worker.runner import run_job


def test_an_adapter_beside_a_model_is_refused_at_planning_and_in_a_waiting_job():
    study = finetune(**from_folder(checkpoint("model")))
    job = prepared(study).runs[0].job
    Path("model/adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r'finetune.model: "model" holds an adapter'):
        plan(study)
    with pytest.raises(InputError, match='"model" holds an adapter'):
        run_job(job_file(job))


def test_a_template_that_asks_for_the_date_gets_the_same_on_every_day():
    folder = checkpoint("dated", template="{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    peer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "user", "content": ""}]
    assert str(datetime.now().year) in peer.apply_chat_template(turns, tokenize=False)
    study = finetune(**from_folder(folder))
    recipe = prepared(study).runs[0].job.recipe
    (shard,) = Path("results/store/data").glob("*/*")
    assert peer.decode(ChatRows(shard, 96, False, 0).tokens[:40]).startswith("26 Jul 2024")
    # Rows that were prepared with another date have another identity, and no other rows do.
    assert recipe.data.template_date == "2024-07-26"
    assert plan(study).runs[0].identity == recipe.identity
    undated = plan(finetune(**from_folder(checkpoint("plain"))))
    assert "template_date" not in undated.runs[0].job.recipe.data.plain()
