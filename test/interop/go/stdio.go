package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
)

// A test drives a tool with one JSON object per line on stdin, and reads one per line on stdout.
// Each {id, command, args} is answered by {id, result} or {id, error}. Any other line is an event.

type object = map[string]any

type handler func(args json.RawMessage) (result any, err error)

var (
	stdoutMutex sync.Mutex
	stdout      = json.NewEncoder(os.Stdout)
)

func emit(line object) {
	stdoutMutex.Lock()
	defer stdoutMutex.Unlock()
	if err := stdout.Encode(line); err != nil {
		fmt.Fprintln(os.Stderr, "writing to the test:", err)
		os.Exit(1)
	}
}

// serveCommands returns when stdin closes, so a tool never outlives the test that started it.
func serveCommands(handlers map[string]handler) error {
	stdin := json.NewDecoder(os.Stdin)
	for {
		var line struct {
			ID      int
			Command string
			Args    json.RawMessage
		}
		if err := stdin.Decode(&line); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading a command: %w", err)
		}
		handle := handlers[line.Command]
		if handle == nil {
			emit(object{"id": line.ID, "error": "unknown command " + line.Command})
		} else if result, err := handle(line.Args); err != nil {
			emit(object{"id": line.ID, "error": err.Error()})
		} else {
			emit(object{"id": line.ID, "result": result})
		}
	}
}
