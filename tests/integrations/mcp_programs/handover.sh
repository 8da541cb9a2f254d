# The conformance suite starts this as each scenario's client. It hands the scenario to the test,
# which saves starting Python each time, and waits until the test has finished with it.
exec 3<>"/dev/tcp/127.0.0.1/$1"
printf '%s %s %s\n' "$MCP_CONFORMANCE_SCENARIO" "$2" "${MCP_CONFORMANCE_CONTEXT:-null}" >&3
cat <&3
