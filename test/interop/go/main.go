// The Go side of the interop tests. One program holds every tool, so that it is linked once.
package main

import (
	"fmt"
	"maps"
	"os"
	"slices"
)

var tools = map[string]func(args []string) error{
	"authorizer":    runAuthorizer,
	"backends":      runBackends,
	"client":        runClient,
	"collector":     runCollector,
	"control-plane": runControlPlane,
	"describe":      runDescribe,
	"fleet":         runFleet,
	"rate-limiter":  runRateLimiter,
	"server":        runServer,
	"status-client": runStatusClient,
}

func main() {
	if len(os.Args) < 2 || tools[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "the first argument must be one of", slices.Sorted(maps.Keys(tools)))
		os.Exit(2)
	}
	if err := tools[os.Args[1]](os.Args[2:]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[1], err)
		os.Exit(1)
	}
}
