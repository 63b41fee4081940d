"""Properties of the scheduler and its caches."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scheduling import Simulation, prompt

specs = st.tuples(st.sampled_from(["", "0101", "01A01", "01B01", "0101A0"]), st.text("01ABCD", min_size=1, max_size=5))
actions = st.one_of(
    st.tuples(st.just("add"), specs.map("".join), st.integers(1, 14)),
    st.tuples(st.just("add"), specs.map("".join), st.integers(1, 14), st.integers(0, 2)),
    st.tuples(st.just("step"), st.integers(1, 5)),
    st.tuples(st.sampled_from(["abort", "fail"]), st.integers(0, 9)),
)


@settings(max_examples=800)
@given(
    st.lists(actions, min_size=4, max_size=25),
    st.fixed_dictionaries(
        {
            "sequences": st.integers(1, 6),
            "tokens": st.integers(1, 40),
            "image_tokens": st.integers(1, 12),
            "block_size": st.integers(1, 7),
            "prefix_cache": st.booleans(),
            "chunked_prefill": st.booleans(),
            "encoder_cache": st.booleans(),
            "drafts": st.sampled_from([False, True, "every state"]),
            "overlaps": st.booleans(),
            "encoder_cache_bytes": st.integers(0, 20),
            "idle_limit": st.none() | st.integers(1, 4),
            "sees_ahead": st.booleans(),
        }
    ),
    st.integers(0, 10),
    st.just(0) | st.integers(1, 12),
    st.just(0) | st.integers(2, 7),
)
def test_every_sequence_reads_its_own_history_and_finishes(script, options, spare_blocks, window, states):
    longest = max((len(prompt(action[1]).token_ids) + action[2] for action in script if action[0] == "add"), default=1)
    size, pools = options["block_size"], {"states": states}
    if window and options["chunked_prefill"]:  # as few blocks as sizing.py would allow
        fewest = min(-(-longest // size), -(-(window + 9 * options["sees_ahead"]) // size) + 2)
        pools |= {"window": window, "window_blocks": fewest + spare_blocks // 2}
    options["sees_ahead"] &= not states  # no model has both
    simulation = Simulation(-(-longest // size) + spare_blocks, pools=pools, **options)
    for verb, *arguments in script:
        if verb == "add":
            simulation.add(*arguments)
        elif verb == "step":
            for _ in range(arguments[0]):
                simulation.step()
        elif verb == "abort" and (ids := list(simulation.unfinished)):
            simulation.scheduler.end(ids[arguments[0] % len(ids)])
            simulation.read_output()
        elif verb == "fail" and simulation.unfinished:
            simulation.fail(arguments[0] % 2)
    simulation.finish()


def test_a_decode_step_names_only_what_changed():
    simulation = Simulation()
    simulation.add("01A0", new_tokens=9)
    first, second, third = simulation.step(), simulation.step(), simulation.step()
    assert [len(step.encodes) for step in (first, second, third)] == [1, 0, 0]
    assert [step.batch.new_blocks[1].tolist() for step in (first, second, third)] == [[0, 1], [], [2]]


def test_requests_that_arrive_together_compute_their_prefix_once():
    for tokens in (64, 6):  # in one step, and over several
        simulation = Simulation(tokens=tokens)
        for ending in "2345":
            simulation.add("0101ABC" + ending)
        assert (simulation.finish().computed_tokens, simulation.stats.encoded_units) == (16 + 4, 3)


def test_the_same_tokens_over_other_pixels_share_nothing_past_the_text():
    simulation = Simulation()
    simulation.add("0101A01")
    simulation.finish()
    other = simulation.add("0101B01")
    simulation.finish()
    assert other.cached_tokens == 4


def test_a_window_lets_its_old_blocks_go_and_still_finds_the_prefix():
    simulation = Simulation(tokens=8, pools={"window": 6, "window_blocks": 5})
    simulation.add("01" * 30, new_tokens=4)
    simulation.finish()
    again = simulation.add("01" * 30 + "2")
    assert (simulation.finish().stats.preemptions, again.cached_tokens) == (0, 60)


def test_a_second_question_about_an_image_starts_from_the_state_after_it():
    simulation = Simulation(pools={"states": 6})
    first, second = simulation.add("0101AB" + "2" * 12), simulation.add("0101AB" + "3" * 12)
    simulation.finish()
    assert (first.cached_tokens, second.cached_tokens) == (0, 12)


def test_decodes_go_on_and_text_goes_ahead_while_an_image_is_encoded():
    simulation = Simulation()
    streaming = simulation.add("01", new_tokens=9)
    simulation.step()
    large, other_image, text = simulation.add("1ABC1"), simulation.add("0D"), simulation.add("11")
    step = simulation.step()
    assert step.ids.tolist() == [streaming.id, large.id, text.id]
    assert len(step.encodes) == 1
    assert other_image in simulation.scheduler.waiting


def test_a_later_prompt_reuses_accepted_draft_tokens_and_no_wrong_one():
    simulation = Simulation(drafts=True)
    first = simulation.add("01", new_tokens=39)
    assert 0 < simulation.finish().stats.confirmed_tokens < simulation.stats.guessed_tokens
    later = simulation.add("".join(map(str, first.token_ids)))
    simulation.finish()
    assert later.cached_tokens == 40


def test_the_youngest_is_preempted():
    simulation = Simulation(blocks=4)
    simulation.add("0000", new_tokens=9)
    youngest = simulation.add("1111", new_tokens=9)
    while not simulation.stats.preemptions:
        simulation.step()
    assert list(simulation.scheduler.waiting) == [youngest]
    simulation.finish()


def test_finished_prefixes_do_not_claim_ever_more_memory():
    simulation = Simulation(blocks=1000, idle_limit=6)
    for number in range(100):
        simulation.add(f"{number:09b}")
        simulation.finish()
    assert max(block for block, _ in simulation.runner.slots[0]) < 10
