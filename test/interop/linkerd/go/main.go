// Linkerd's side of the interop tests, on the official linkerd2-proxy-api bindings. The messages
// and gRPC stubs are Linkerd's; the behaviour of the controllers and sidecars here is ours.
// stdio.go and describe.go are links to those of the other Go program.
package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
)

func main() {
	tools := map[string]func([]string) error{"describe": runDescribe, "mesh": runMesh}
	if len(os.Args) < 2 || tools[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "the first argument must be describe or mesh")
		os.Exit(2)
	}
	if err := tools[os.Args[1]](os.Args[2:]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[1], err)
		os.Exit(1)
	}
}

func runMesh([]string) error {
	ca, err := newAuthority()
	if err != nil {
		return err
	}
	controllers := newControllers(ca)
	return serveCommands(map[string]handler{
		"controllers": command(controllers.start),
		"set":         command(controllers.set),
		"backend":     command(ca.startBackend),
		"sidecar":     command(ca.startSidecar),
		"call":        command(ca.call),
		"tap":         command(ca.observe),
	})
}

func command[Args any](run func(Args) (any, error)) handler {
	return func(raw json.RawMessage) (any, error) {
		var args Args
		if err := json.Unmarshal(raw, &args); err != nil {
			return nil, err
		}
		return run(args)
	}
}

func listen() (net.Listener, int, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, 0, err
	}
	return listener, listener.Addr().(*net.TCPAddr).Port, nil
}
