package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	csds "github.com/envoyproxy/go-control-plane/envoy/service/status/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// runStatusClient is a client of the Client Status Discovery Service on loopback. "fetch" gives one
// response, and "stream" the responses to two requests on one stream.
func runStatusClient([]string) error {
	return serveCommands(map[string]handler{
		"fetch": withStatusClient(func(ctx context.Context, client csds.ClientStatusDiscoveryServiceClient, request *csds.ClientStatusRequest) (any, error) {
			return inspectStatus(client.FetchClientStatus(ctx, request))
		}),
		"stream": withStatusClient(func(ctx context.Context, client csds.ClientStatusDiscoveryServiceClient, request *csds.ClientStatusRequest) (any, error) {
			stream, err := client.StreamClientStatus(ctx)
			if err != nil {
				return nil, err
			}
			responses := make([]object, 2)
			for i := range responses {
				if err := stream.Send(request); err != nil {
					return nil, err
				}
				if responses[i], err = inspectStatus(stream.Recv()); err != nil {
					return nil, err
				}
			}
			return responses, stream.CloseSend()
		}),
	})
}

// withStatusClient makes a command that takes a port and, optionally, a request in proto-JSON.
func withStatusClient(ask func(context.Context, csds.ClientStatusDiscoveryServiceClient, *csds.ClientStatusRequest) (any, error)) handler {
	return func(args json.RawMessage) (any, error) {
		command := struct {
			Port    int
			Request json.RawMessage
		}{Request: []byte("{}")}
		if err := json.Unmarshal(args, &command); err != nil {
			return nil, err
		}
		request := &csds.ClientStatusRequest{}
		if err := protojson.Unmarshal(command.Request, request); err != nil {
			return nil, err
		}
		target := fmt.Sprintf("127.0.0.1:%d", command.Port)
		connection, err := grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err != nil {
			return nil, err
		}
		defer connection.Close()
		ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		defer cancel()
		return ask(ctx, csds.NewClientStatusDiscoveryServiceClient(connection), request)
	}
}

// inspectStatus adds the response's bytes, in which every resource is exactly as it was sent.
func inspectStatus(response *csds.ClientStatusResponse, err error) (object, error) {
	if err != nil {
		return nil, err
	}
	inspected := inspect(response)
	inspected["bytes"], err = proto.Marshal(response)
	return inspected, err
}
