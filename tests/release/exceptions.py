"""The release's tests that the working tree fails on purpose. A new release empties the list.

Each group fails for a change that `docs/changelog.md` gives an upgrade step for.
"""

from typing import NamedTuple


class Excepted(NamedTuple):
    """`test` is the id of a test or of one of its cases, and its failure contains `fails_with`."""

    test: str
    fails_with: str

    def names(self, case: str) -> bool:
        return self.test in (case, case.partition("[")[0])

    def explains(self, case: str, failure: str) -> bool:
        return self.names(case) and self.fails_with in failure


EXCEPTIONS = [
    # After a stop, the cause and the tools' output are in `detail`, and no longer in `answer`.
    Excepted(
        "test_account_commands.py::test_a_run_stops_at_the_cap_and_the_printed_commands_go_on",
        "(3, False, 1) == (3, True, 1)",
    ),
    Excepted(
        "test_accounts.py::test_a_request_that_cannot_fit_stops_and_goes_on_with_more_room",
        "Stopped because",
    ),
    Excepted(
        "test_accounts.py::test_a_sub_agent_stops_the_whole_request_and_goes_on_where_it_was",
        "Stopped because",
    ),
    Excepted("test_aio.py::test_trios_things_under_asyncio_name_the_mistake", "Stopped because"),
    Excepted(
        "test_attachments_on_the_wire.py::test_a_refused_picture_of_the_user_is_an_error_that_says_so",
        "Stopped because",
    ),
    Excepted(
        "test_attachments_on_the_wire.py::test_data_that_a_server_echoes_stays_out_of_the_error",
        "Stopped because",
    ),
    Excepted("test_batch.py::test_a_run_that_a_row_left_behind_still_counts", "Stopped because"),
    Excepted("test_command_line.py::test_an_interrupt_still_gives_the_result", "Stopped because"),
    Excepted(
        "test_compaction.py::test_a_request_too_big_by_itself_fails_at_once", "Stopped because"
    ),
    Excepted(
        "test_examples.py::test_a_reader_who_follows_a_page_sees_what_it_shows[docs/tutorial.md]",
        "Stopped because",
    ),
    Excepted("test_late_answers.py::test_a_check_of_the_answer_that_overruns", "Stopped because"),
    Excepted("test_limits.py::test_a_timeout_keeps_the_work_and_names_the_step", "Stopped because"),
    Excepted(
        "test_limits.py::test_an_empty_reply_is_a_model_error_with_an_answer", "Stopped because"
    ),
    Excepted("test_limits.py::test_an_endless_stream_ends_and_keeps_its_text", "Stopped because"),
    Excepted("test_limits.py::test_calls_on_the_last_turn_are_not_run", "add gave 2"),
    Excepted(
        "test_nesting.py::test_a_sub_agent_cut_by_the_requests_deadline_loses_no_findings",
        "Stopped because",
    ),
    Excepted(
        "test_nesting.py::test_the_answer_counts_nested_calls_that_finished", "Stopped because"
    ),
    Excepted(
        "test_no_descriptors.py::test_with_no_file_descriptor_left_a_request_gives_a_result",
        "Stopped because",
    ),
    Excepted(
        "test_stored_commands.py::test_a_pause_shows_whole_arguments_and_commands_that_survive_a_shell",
        "JSONDecodeError",
    ),
    Excepted(
        "test_stream.py::test_a_stream_has_a_result_after_a_cancellation_from_outside",
        "Stopped because",
    ),
    Excepted(
        "test_windows_of_servers.py::test_a_limit_on_bytes_costs_pictures_and_teaches_no_window",
        "Stopped because",
    ),
    # A command does not exit with 0 after a limit ran out, nor piped `chat` after a failed turn.
    Excepted(
        "test_approval_in_place.py::test_a_terminal_that_a_tool_left_raw_can_answer", "3 != 0"
    ),
    Excepted("test_chat.py::test_a_refused_attachment_does_not_spoil_the_conversation", "1 != 0"),
    Excepted("test_chat.py::test_piped_input_is_a_turn_a_line", "3 != 0"),
    Excepted("test_command_line.py::test_exit_statuses", "(3, 'answered') == (0, 'answered')"),
    Excepted(
        "test_typed_commands.py::test_strict_fails_an_answer_that_came_after_a_limit", "3 != 0"
    ),
    # A request is not complete if a sub-agent ran out of a limit.
    # A command's output has an escape for a byte that is not UTF-8.
    Excepted("test_process_tree.py::test_reports_both_streams_and_the_status", "xff"),
    # A typed answer in the middle of prose is corrected, and a pattern has ECMAScript's meaning.
    Excepted(
        "test_replies.py::test_a_typed_answer_among_prose_is_taken_if_it_is_the_only_value",
        "euros=68",
    ),
    Excepted("test_patterns.py::test_a_pattern", "(False, False) == (True, False)"),
    # A policy sees a call's defaults too.
    # Approving a call of a cancelled run is an error.
    Excepted("test_approval.py::test_a_cancelled_run_can_no_longer_be_approved", "so the call"),
    Excepted(
        "test_batch.py::test_an_edited_row_cancels_its_run_and_can_be_changed_back", "so the call"
    ),
    Excepted(
        "test_store.py::test_after_finishes_the_earlier_run_so_that_its_calls_cannot_run",
        "so the call",
    ),
    # A `run_id` is refused for other instructions, and a forced skill stays in force.
    Excepted("test_store_failures.py::test_no_key_reaches_the_file", "with other instructions"),
    Excepted(
        "test_store.py::test_after_refuses_before_it_finishes_the_earlier_run",
        "saved under the skill",
    ),
    # A limit in `SKILL.md` applies wherever it is written, and a misspelt one is an error.
    Excepted("test_skill_folders.py::test_a_near_miss_is_warned_of", "would restrict nothing"),
    Excepted("test_skill_folders.py::test_a_near_miss_is_warned_of", "not enough values to unpack"),
    # `load_history` keeps system messages.
    Excepted("test_history.py::test_a_history_in_openais_format_is_read", "SystemMessage"),
    # No code page is guessed.
    Excepted(
        "test_attachments.py::test_a_code_page_is_guessed_from_its_accents_however_late_and_is_named",
        "is not UTF-8",
    ),
    Excepted("test_attachments.py::test_a_stray_byte_garbles_no_utf_8", "is not UTF-8"),
    Excepted(
        "test_attachments.py::test_text_is_kept_as_utf_8_however_it_was_saved[cp1252]",
        "is not UTF-8",
    ),
    Excepted(
        "test_file_contents.py::test_a_few_kinds_of_control_character_do_not_make_text_binary",
        "is not UTF-8",
    ),
    Excepted(
        "test_file_contents.py::test_text_in_an_old_code_page_is_read_as_far_as_it_can_be",
        "is not UTF-8",
    ),
    # A batch's output has `complete`, and continuing with another agent is refused.
    Excepted("test_batch.py::test_a_changed_agent_is_warned_of_until_a_restart", "--keep-answers"),
    Excepted(
        "test_batch.py::test_a_model_cannot_steer_a_terminal_through_a_table",
        "one more item: 'true'",
    ),
    Excepted(
        "test_batch.py::test_a_table_has_the_inputs_columns_and_the_typed_fields",
        "stop_reason complete",
    ),
    Excepted("test_batch.py::test_no_cell_of_a_table_is_a_formula", "'complete' !="),
    Excepted("test_batch.py::test_records_are_in_input_order_whenever_rows_end", "'complete' !="),
    Excepted(
        "test_examples.py::test_a_reader_who_follows_a_page_sees_what_it_shows[docs/recipes/capped-batch.md]",
        "answered,true",
    ),
    Excepted("test_examples.py::test_the_python_of_a_page[docs/batch.md]", '"batch.md", line 7'),
    # A request's limits reserve a bound on the input, so a prompt needs more room.
    Excepted("test_providers.py::test_reasoning_that_shows_only_in_the_total_is_charged", "0 != 1"),
    Excepted(
        "test_responses.py::test_a_budget_too_small_for_the_api_is_a_stop_and_no_error", "KeyError"
    ),
    Excepted(
        "test_stalls.py::test_stalled_calls_are_charged_until_the_token_limit_stops_them",
        "assert 0 < ",
    ),
    # A model with no cap of its own starts with a tenth of what is left, and not with 4,096 tokens.
    Excepted(
        "test_accounts.py::test_a_requests_own_limit_and_the_models_cap_keep_their_names",
        "'answered'",
    ),
    Excepted("test_accounts.py::test_a_call_reserves_nothing_while_its_model_is_busy", "== (2, 2)"),
    Excepted(
        "test_accounts.py::test_a_call_in_flight_is_not_spent_and_one_that_is_stopped_keeps_its_bound",
        "4096",
    ),
    Excepted("test_accounts.py::test_the_bound_goes_on_from_the_providers_count", "4096"),
    Excepted(
        "test_token_limits.py::test_a_large_budget_asks_for_no_more_than_a_model_can_give", "128000"
    ),
    # A cap on cost looks prices up, and the local model's are zero.
    Excepted("test_command_line.py::test_a_mistake_is_one_line[arguments7-needs prices]", "assert"),
    # A summary that fails or is cut short is tried again.
    Excepted(
        "test_compaction.py::test_the_next_summary_makes_up_for_one_that_failed",
        "'summarize' != 'trim'",
    ),
    Excepted(
        "test_compaction.py::test_a_summary_that_was_cut_short_does_not_replace_the_notes",
        "Good notes",
    ),
    # Deltas that arrive together are joined.
    Excepted("test_openai.py::test_a_streamed_round_trip_on_one_connection", "['It is 3.'] =="),
    Excepted(
        "test_openai.py::test_the_text_protocol_constrains_replies_and_streams_only_the_answer",
        "At index 1 diff",
    ),
    Excepted("test_providers.py::test_a_key_never_shows", "'It is [redacted], sk' =="),
    # A call has fewer awaits than this test expects to cancel it at.
    Excepted(
        "test_openai.py::test_a_cancel_at_every_await_leaves_no_socket_and_no_stale_reply", "> 5"
    ),
    # `show` has a line under each step, and draws a running run.
    Excepted("test_seeing.py::test_the_timeline_of_a_pause_in_a_sub_agent", "◀ paused"),
    Excepted(
        "test_stored_commands.py::test_a_running_run_is_in_use_until_it_is_cancelled", "Still going"
    ),
    # A store also has each run's system text and tools, and the start of its prompt in its row.
    Excepted(
        "test_attachments.py::test_a_store_keeps_an_attachment_once_and_as_long_as_it_is_needed",
        "4 == 2",
    ),
    Excepted("test_store.py::test_after_copies_nothing", "2 == 1"),
    # A batch can write a workbook, and takes the agents for asyncio and for plain code.
    Excepted(
        "test_batch.py::test_a_mistake_costs_nothing_and_changes_no_file"
        "[out.xlsx-settings4-name a .csv]",
        "DID NOT RAISE",
    ),
    Excepted("test_sync.py::test_what_belongs_elsewhere_is_refused_with_the_remedy", "aio.Agent"),
    # There are new names and fields. `saved_files.py` checks that none of the old ones is gone.
    Excepted("test_architecture.py::test_the_public_members[Result]", "'detail'"),
    Excepted("test_architecture.py::test_the_public_names[]", "'Answer'"),
    Excepted("test_architecture.py::test_the_public_names[.tools]", "'ExternalTool'"),
    Excepted("test_architecture.py::test_the_public_names[.events]", "'ApprovalDecided'"),
    Excepted("test_architecture.py::test_the_public_names[.batch]", "'Score'"),
    Excepted("test_architecture.py::test_the_public_names[.testing]", "'replay'"),
    Excepted("test_doors.py::test_each_door_has_the_cores_methods_and_arguments", "'store'"),
    Excepted("test_architecture.py::test_the_public_members[Agent]", "'check_resume'"),
    Excepted("test_architecture.py::test_the_public_members[LoopContext]", "'metadata'"),
    Excepted("test_architecture.py::test_the_public_members[Store]", "'accounts'"),
    Excepted("test_architecture.py::test_the_arguments_of_handle", "'conversation'"),
]
