# Runs COMMAND. Replica 0 adds a line to FILE, which ends in X until the command has ended, and then in S or F.
# Arguments: FILE REPLICA JOB -- COMMAND...
file=$1 replica=$2 job=$3
shift 4
[ "$replica" = 0 ] || exec "$@"
mkdir -p -- "$(dirname -- "$file")" && echo "$job X" >>"$file" || exit
"$@"
code=$?
[ $code = 0 ] && outcome=S || outcome=F
# Other jobs may share the file, so only this one byte is written.
line=$(grep -bxF -- "$job X" "$file" | tail -n 1)
[ -z "$line" ] || printf $outcome | dd of="$file" bs=1 seek=$((${line%%:*} + ${#job} + 1)) conv=notrunc 2>/dev/null
exit $code
