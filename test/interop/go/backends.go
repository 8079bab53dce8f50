package main

import (
	"encoding/json"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// A backend answers every method, and says in its trailers who it is and what it saw.
// The call's metadata says what else to do:
//
//	call-id        counts the attempts that carry this value
//	fail-with      status codes for the first attempts, separated by commas
//	fail-at        limits fail-with to the backend of this name
//	pushback       is returned as grpc-retry-pushback-ms
//	headers-first  sends response headers before the status
//	hold           waits for the command "release"
type backend struct {
	name    string
	down    atomic.Bool
	sockets sync.Map
	net.Listener
}

var (
	attempts sync.Map
	held     atomic.Int32
	gate     atomic.Pointer[chan struct{}]
)

func runBackends([]string) error {
	backends := map[string]*backend{}
	gate.Store(new(make(chan struct{})))
	return serveCommands(map[string]handler{
		"start": withArgs(func(name string) (any, error) {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return nil, err
			}
			b := &backend{name: name, Listener: listener}
			backends[name] = b
			go grpc.NewServer(grpc.UnknownServiceHandler(b.answer)).Serve(b)
			return listener.Addr().(*net.TCPAddr).Port, nil
		}),
		"down": withArgs(func(name string) (any, error) {
			backends[name].down.Store(true)
			for socket := range backends[name].sockets.Range {
				socket.(net.Conn).Close()
			}
			backends[name].sockets.Clear()
			return nil, nil
		}),
		"up": withArgs(func(name string) (any, error) {
			backends[name].down.Store(false)
			return nil, nil
		}),
		"held": func(json.RawMessage) (any, error) { return held.Load(), nil },
		"release": func(json.RawMessage) (any, error) {
			close(*gate.Swap(new(make(chan struct{}))))
			return nil, nil
		},
	})
}

// Accept cuts connections while the backend is down. It keeps its port, which another test
// running alongside could otherwise be given.
func (b *backend) Accept() (net.Conn, error) {
	for {
		socket, err := b.Listener.Accept()
		if err != nil {
			return nil, err
		}
		b.sockets.Store(socket, nil)
		if !b.down.Load() {
			return socket, nil
		}
		socket.Close()
	}
}

func (b *backend) answer(_ any, stream grpc.ServerStream) error {
	ctx := stream.Context()
	incoming, _ := metadata.FromIncomingContext(ctx)
	header := func(name string) string { return strings.Join(incoming[name], ",") }
	attempt := 1
	if id := header("call-id"); id != "" {
		count, _ := attempts.LoadOrStore(id, new(atomic.Int32))
		attempt = int(count.(*atomic.Int32).Add(1))
	}
	deadline, _ := ctx.Deadline()
	stream.SetTrailer(metadata.Pairs(
		"backend", b.name,
		"attempts", strconv.Itoa(attempt),
		"seen-authority", header(":authority"),
		"seen-timeout-ms", fmt.Sprint(time.Until(deadline).Milliseconds()),
	))
	if err := stream.RecvMsg(&emptypb.Empty{}); err != nil {
		return err
	}
	if header("hold") != "" {
		released := *gate.Load()
		held.Add(1)
		defer held.Add(-1)
		select {
		case <-released:
		case <-ctx.Done():
			// Only a deadline ends a held call, though the client's reset may be what says so.
			return status.Error(codes.DeadlineExceeded, "held until the deadline")
		}
	}
	if header("headers-first") != "" {
		if err := stream.SendHeader(nil); err != nil {
			return err
		}
	}
	failures := strings.Split(header("fail-with"), ",")
	if at := header("fail-at"); attempt <= len(failures) && (at == "" || at == b.name) {
		if code, _ := strconv.Atoi(failures[attempt-1]); code != 0 {
			if pushback := header("pushback"); pushback != "" {
				stream.SetTrailer(metadata.Pairs("grpc-retry-pushback-ms", pushback))
			}
			return status.Error(codes.Code(code), "as asked")
		}
	}
	return stream.SendMsg(&emptypb.Empty{})
}
