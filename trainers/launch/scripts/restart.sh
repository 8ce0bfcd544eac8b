# Runs a command, and restarts it whenever its exit status is 128 or more. Forwards SIGTERM, waits
# for the command, and then returns 143 unless it succeeded. Status 175 requests a restart and is
# never limited; 10 consecutive crashes, each within 60 s of the start, return 1.
run_with_restarts() {
  local pid='' status start_time crash_count=0 is_terminated=0
  trap 'is_terminated=1; kill -TERM $pid 2>/dev/null' TERM
  until ((is_terminated)); do
    start_time=$SECONDS
    "$@" &
    pid=$!
    # A trapped signal interrupts `wait` while the command is still running.
    while wait $pid; status=$?; kill -0 $pid 2>/dev/null; do :; done
    pid=''
    if ((status == 0 || (status < 128 && !is_terminated))); then return $status; fi
    if ((is_terminated)); then break; fi
    if ((status == 175 || SECONDS - start_time >= 60)); then
      crash_count=0
    elif ((++crash_count == 10)); then
      echo "The task crashed $crash_count times in a row, last with status $status." >&2
      return 1
    fi
    echo "The task exited with status $status. Restarting it." >&2
    sleep "${MQL_RESTART_DELAY_SECONDS:-1}"
  done
  return 143
}
