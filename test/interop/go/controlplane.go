package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	lrs "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	"google.golang.org/grpc"
)

// runControlPlane serves go-control-plane's snapshot cache on loopback, over gRPC and REST.
func runControlPlane(args []string) error {
	flags := flag.NewFlagSet("control-plane", flag.ExitOnError)
	port := flags.Int("port", 0, "port on 127.0.0.1; 0 takes a free one")
	node := flags.String("node", "interop", "the node id that snapshots are for")
	ads := flags.Bool("ads", false, "answer only requests that name every resource of their type")
	heartbeat := flags.Duration("heartbeat", 0, "interval between TTL heartbeats; 0 sends none")
	deltaTTLs := flags.Bool("delta-ttls", false, "send the TTLs of runtime layers over Delta too")
	loadInterval := flags.Duration("load-interval", 100*time.Millisecond, "interval between load reports")
	socket := flags.String("socket", "", "path of a Unix socket to serve gRPC on as well")
	if err := flags.Parse(args); err != nil {
		return err
	}

	ctx := context.Background()
	var snapshots cache.SnapshotCache
	if *heartbeat > 0 {
		snapshots = cache.NewSnapshotCacheWithHeartbeating(ctx, *ads, cache.IDHash{}, nil, *heartbeat)
	} else {
		snapshots = cache.NewSnapshotCache(*ads, cache.IDHash{}, nil)
	}
	customTypes := []string{resource.VirtualHostType, lbEndpointType}
	if *deltaTTLs {
		customTypes = append(customTypes, resource.RuntimeType)
	}
	custom := newDeltaCache(snapshots, customTypes)
	grpcServer := grpc.NewServer(grpc.StreamInterceptor(reportMethod))
	xdsServer := server.NewServer(ctx, custom, reportTraffic)
	registerDiscovery(grpcServer, xdsServer)
	lrs.RegisterLoadReportingServiceServer(grpcServer, loadSink{*loadInterval})

	listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", *port))
	if err != nil {
		return err
	}
	go func() {
		fmt.Fprintln(os.Stderr, "serving:", grpcServer.Serve(listener))
		os.Exit(1)
	}()
	if *socket != "" {
		unixListener, err := net.Listen("unix", *socket)
		if err != nil {
			return err
		}
		go func() {
			fmt.Fprintln(os.Stderr, "serving the socket:", grpcServer.Serve(unixListener))
			os.Exit(1)
		}()
	}
	restListener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	go func() {
		fmt.Fprintln(os.Stderr, "serving REST:", http.Serve(restListener, restHandler(xdsServer)))
		os.Exit(1)
	}()

	return serveCommands(map[string]handler{
		"port": func(json.RawMessage) (any, error) {
			return listener.Addr().(*net.TCPAddr).Port, nil
		},
		"restPort": func(json.RawMessage) (any, error) {
			return restListener.Addr().(*net.TCPAddr).Port, nil
		},
		"encode":     encodeResponse,
		"decodeLoad": withArgs(decodeLoad),
		"snapshot": func(args json.RawMessage) (any, error) {
			next, err := parseConfiguration(args)
			if err != nil {
				return nil, err
			}
			custom.set(next.version, next.enveloped)
			return nil, snapshots.SetSnapshot(ctx, *node, next.snapshot)
		},
	})
}
