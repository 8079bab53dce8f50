package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"sync"
	"sync/atomic"

	hds "github.com/envoyproxy/go-control-plane/envoy/service/health/v3"
	metrics "github.com/envoyproxy/go-control-plane/envoy/service/metrics/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"
)

// collector serves the Health Discovery Service and the Metrics Service, for which
// go-control-plane has bindings but no servers. Each message becomes a "health" or "metrics" event.
type collector struct {
	hds.UnimplementedHealthDiscoveryServiceServer
	streams atomic.Int64
	mutex   sync.Mutex
	// The newest Health Discovery stream.
	checker hds.HealthDiscoveryService_StreamHealthCheckServer
}

func report(event string, stream int64, inspected object) {
	line := object{"event": event, "stream": stream}
	maps.Copy(line, inspected)
	emit(line)
}

func (c *collector) StreamHealthCheck(stream hds.HealthDiscoveryService_StreamHealthCheckServer) error {
	c.mutex.Lock()
	c.checker = stream
	c.mutex.Unlock()
	for id := c.streams.Add(1); ; {
		message, err := stream.Recv()
		if err != nil {
			return err
		}
		report("health", id, inspect(message))
	}
}

func (c *collector) StreamMetrics(stream metrics.MetricsService_StreamMetricsServer) error {
	for id := c.streams.Add(1); ; {
		message, err := stream.Recv()
		if err != nil {
			return err
		}
		report("metrics", id, inspect(message))
	}
}

// assign sends a HealthCheckSpecifier, given in proto-JSON.
func (c *collector) assign(args json.RawMessage) (any, error) {
	specifier := &hds.HealthCheckSpecifier{}
	if err := protojson.Unmarshal(args, specifier); err != nil {
		return nil, err
	}
	if err := specifier.ValidateAll(); err != nil {
		return nil, err
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.checker == nil {
		return nil, errors.New("no client has connected")
	}
	return nil, c.checker.Send(specifier)
}

func runCollector([]string) error {
	services := &collector{}
	server := grpc.NewServer()
	hds.RegisterHealthDiscoveryServiceServer(server, services)
	metrics.RegisterMetricsServiceServer(server, services)
	defer server.Stop()
	return serveCommands(map[string]handler{
		// Takes a port, or zero for a free one, and gives the port.
		"start": func(args json.RawMessage) (any, error) {
			var port int
			if err := json.Unmarshal(args, &port); err != nil {
				return nil, err
			}
			listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port))
			if err != nil {
				return nil, err
			}
			go server.Serve(listener)
			return listener.Addr().(*net.TCPAddr).Port, nil
		},
		"assign": services.assign,
	})
}
