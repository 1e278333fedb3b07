# Runs COMMAND. Replica 0 adds a line to FILE, which ends in X until the command has ended, and then in S or F.
# Arguments: FILE REPLICA JOB -- COMMAND...
file=$1 replica=$2 job=$3
shift 4
[ "$replica" = 0 ] || exec "$@"
mkdir -p -- "$(dirname -- "$file")" && echo "$job X" >>"$file" || exit
"$@"
code=$?
[ $code = 0 ] && outcome=S || outcome=F
lines=$(sed "\$s/X\$/$outcome/" <"$file") && printf '%s\n' "$lines" >"$file"
exit $code
