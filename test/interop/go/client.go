package main

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	xdscreds "google.golang.org/grpc/credentials/xds"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	_ "google.golang.org/grpc/xds"
	"google.golang.org/protobuf/types/known/emptypb"
)

type callSpec struct {
	Path         string
	Metadata     map[string][]string
	TimeoutMs    int
	WaitForReady bool
}

var quickReconnect = grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.6, MaxDelay: 100 * time.Millisecond},
	MinConnectTimeout: 20 * time.Second,
}

// runClient is grpc-go as an application uses it, bootstrapped by GRPC_XDS_BOOTSTRAP_CONFIG.
func runClient([]string) error {
	channels := map[string]*grpc.ClientConn{}
	return serveCommands(map[string]handler{
		"dial": withArgs(func(args struct {
			Target         string
			Authority      string
			XdsCredentials bool
		}) (any, error) {
			credentials := insecure.NewCredentials()
			if args.XdsCredentials {
				var err error
				credentials, err = xdscreds.NewClientCredentials(xdscreds.ClientOptions{FallbackCreds: credentials})
				if err != nil {
					return nil, err
				}
			}
			channel, err := grpc.NewClient(args.Target, grpc.WithNoProxy(), grpc.WithConnectParams(quickReconnect),
				grpc.WithTransportCredentials(credentials), grpc.WithAuthority(args.Authority))
			channels[args.Target] = channel
			return nil, err
		}),
		"close": withArgs(func(args struct{ Target string }) (any, error) {
			defer delete(channels, args.Target)
			return nil, channels[args.Target].Close()
		}),
		// The tests work out the expected ring with a hash that is not the library's own.
		"xxh64": withArgs(func(texts []string) (any, error) {
			hashes := make([]string, len(texts))
			for i, text := range texts {
				hashes[i] = fmt.Sprint(xxhash.Sum64String(text))
			}
			return hashes, nil
		}),
		// Outcomes come as an event, so that commands are read while calls are in flight.
		"calls": withArgs(func(args struct {
			Target      string
			Batch       string
			Concurrency int
			Calls       []callSpec
		}) (any, error) {
			channel := channels[args.Target]
			if channel == nil {
				return nil, fmt.Errorf("%s was not dialled", args.Target)
			}
			go func() {
				emit(object{"event": args.Batch, "outcomes": callAll(channel, args.Calls, args.Concurrency)})
			}()
			return nil, nil
		}),
	})
}

func callAll(channel *grpc.ClientConn, calls []callSpec, concurrency int) []object {
	outcomes := make([]object, len(calls))
	slots := make(chan struct{}, concurrency)
	var running sync.WaitGroup
	for i, spec := range calls {
		slots <- struct{}{}
		running.Go(func() {
			outcomes[i] = call(channel, spec)
			<-slots
		})
	}
	running.Wait()
	return outcomes
}

func call(channel *grpc.ClientConn, spec callSpec) object {
	started := time.Now()
	ctx := metadata.NewOutgoingContext(context.Background(), spec.Metadata)
	ctx, cancel := context.WithTimeout(ctx, time.Duration(spec.TimeoutMs)*time.Millisecond)
	defer cancel()
	var received metadata.MD
	result := status.Convert(channel.Invoke(ctx, spec.Path, &emptypb.Empty{}, &emptypb.Empty{},
		grpc.WaitForReady(spec.WaitForReady), grpc.Trailer(&received)))
	trailers := map[string]string{}
	for key, values := range received {
		trailers[key] = values[0]
	}
	return object{
		"code":      int(result.Code()),
		"details":   result.Message(),
		"trailers":  trailers,
		"elapsedMs": time.Since(started).Milliseconds(),
	}
}

func withArgs[Args any](handle func(Args) (any, error)) handler {
	return func(text json.RawMessage) (any, error) {
		var args Args
		if err := json.Unmarshal(text, &args); err != nil {
			return nil, err
		}
		return handle(args)
	}
}
