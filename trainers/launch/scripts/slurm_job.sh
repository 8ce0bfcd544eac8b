# The job cannot progress without its required tasks: the chief and the parameter servers, or every
# synchronous worker. Each updates a heartbeat file, and writes the status that ends the job.

get_task_name() {
  if ((server_count == 0)); then echo "worker-$1"
  elif (($1 == 0)); then echo chief-0
  elif (($1 <= server_count)); then echo "ps-$(($1 - 1))"
  else echo "worker-$(($1 - 1 - server_count))"
  fi
}

# Exits a background subshell once its parent shell has exited. Slurm may not track such orphans.
wait_for_next_heartbeat() {
  sleep "$heartbeat_seconds"
  kill -0 $$ || exit
}

write_heartbeats() {
  while true; do
    touch "$state_directory/$1.heartbeat"
    wait_for_next_heartbeat
  done
}

# Requeues the job when a heartbeat file that matches the pattern $1 misses 10 updates. It compares
# a file's own timestamps and counts intervals, so clock skew and job suspension have no effect.
monitor_heartbeats() {
  local previous='' current stale
  while true; do
    current=$(cd "$state_directory" && stat --format='%n %y' -- $1.heartbeat)
    if [[ $previous && $current ]] && stale=$(grep -Fx -f <(echo "$previous") <<<"$current"); then
      echo "No heartbeat from ${stale%%.*}. Requeueing the job." >>"$log_directory.log"
      scontrol requeue "$job_id" 2>>"$log_directory.log"
    fi
    previous=$current
    for _ in {1..10}; do wait_for_next_heartbeat; done
  done
}

run_rank() {
  local name status is_required=$((server_count == 0 || SLURM_PROCID <= server_count))
  name=$(get_task_name "$SLURM_PROCID")
  if ((is_required)); then write_heartbeats "$name" &>/dev/null & fi
  # The batch script runs on the node of rank 0, so the other nodes must detect its failure.
  if ((SLURM_LOCALID == 0)); then monitor_heartbeats "$(get_task_name 0)" &>/dev/null & fi
  echo "-- rank $SLURM_PROCID on $SLURMD_NODENAME, $(date)" >>"$log_directory/$name.log"
  run_with_restarts "$@" >>"$log_directory/$name.log" 2>&1
  status=$?
  if ((status > 0 && status < 128)); then
    echo "$name failed with status $status. See $log_directory/$name.log." >>"$log_directory.log"
  fi
  if ((SLURM_PROCID == 0 || (is_required && status > 0 && status < 128))); then
    echo $status >"$state_directory/status"
    return $status
  fi
}

job_id=$SLURM_JOB_ID
log_directory=$PWD/$job_name-$job_id
state_directory=$log_directory/state
heartbeat_seconds=${MQL_HEARTBEAT_SECONDS:-15}
rm -rf "$state_directory"  # A requeued job keeps its ID.
mkdir -p "$state_directory" || exit 1

rank_script=$(
  declare -p job_id log_directory state_directory heartbeat_seconds server_count
  declare -f get_task_name wait_for_next_heartbeat write_heartbeats monitor_heartbeats
  declare -f run_with_restarts run_rank
  echo 'run_rank "$@"'
)
srun "${srun_flags[@]}" bash -c "$rank_script" rank "${train_command[@]}" &
srun_pid=$!
monitor_heartbeats '*' &>/dev/null &

# When this script exits, Slurm ends the remaining tasks, including those that hang.
while [[ ! -s $state_directory/status ]] && kill -0 $srun_pid 2>/dev/null; do sleep 1; done
if [[ -s $state_directory/status ]]; then exit "$(<"$state_directory/status")"; fi
wait $srun_pid
