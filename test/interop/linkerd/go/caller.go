package main

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/linkerd/linkerd2-proxy-api/go/tap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
)

// route says how an outbound sidecar whose identity is As reaches a pod on loopback.
type route struct {
	Identity, As string
	Port         int
	// If set, this port is dialled, and Port goes in a transport header.
	InboundPort int
	// Leaves the protocol out of the header.
	Opaque bool
}

func (ca *authority) dial(ctx context.Context, to route, version int) (net.Conn, error) {
	config, err := ca.tlsConfig(to.As)
	if err != nil {
		return nil, err
	}
	config.ServerName = to.Identity
	port := to.Port
	if to.InboundPort != 0 {
		port, config.NextProtos = to.InboundPort, []string{transportALPN}
	}
	conn, err := (&tls.Dialer{Config: config}).DialContext(ctx, "tcp", fmt.Sprintf("127.0.0.1:%d", port))
	if err != nil {
		return nil, err
	}
	if conn.(*tls.Conn).ConnectionState().NegotiatedProtocol == transportALPN {
		if to.Opaque {
			version = 0
		}
		err = header{to.Port, version}.write(conn)
	}
	return struct{ net.Conn }{conn}, err
}

func (ca *authority) channel(to route, authority string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+authority,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return ca.dial(ctx, to, 2)
		}))
}

type callArgs struct {
	route
	// grpc, http1, http2, or orig-proto: HTTP/1.1 carried as HTTP/2.
	Protocol, Authority, Path, Body string
	Headers                         map[string]string
}

// call makes one request on a connection of its own.
func (ca *authority) call(args callArgs) (any, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second)
	defer cancel()
	if args.Protocol != "grpc" {
		return ca.callHTTP(ctx, args)
	}
	channel, err := ca.channel(args.route, args.Authority)
	if err != nil {
		return nil, err
	}
	defer channel.Close()
	var body string
	ctx = metadata.NewOutgoingContext(ctx, metadata.New(args.Headers))
	err = channel.Invoke(ctx, args.Path, args.Body, &body, grpc.ForceCodecV2(textCodec{}))
	return object{"status": status.Code(err).String(), "body": body}, nil
}

func (ca *authority) callHTTP(ctx context.Context, args callArgs) (any, error) {
	version := 2
	if args.Protocol == "http1" {
		version = 1
	}
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetHTTP1(version == 1)
	transport.Protocols.SetUnencryptedHTTP2(version == 2)
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return ca.dial(ctx, args.route, version)
	}
	defer transport.CloseIdleConnections()
	method := "GET"
	if args.Body != "" {
		method = "POST"
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://"+args.Authority+args.Path, strings.NewReader(args.Body))
	if err != nil {
		return nil, err
	}
	for name, value := range args.Headers {
		request.Header.Set(name, value)
	}
	if args.Protocol == "orig-proto" {
		request.Header.Set("l5d-orig-proto", "HTTP/1.1")
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return object{
		"status": response.StatusCode, "body": string(body), "origProto": response.Header.Get("l5d-orig-proto"),
	}, err
}

type observeArgs struct {
	route
	Request json.RawMessage
}

// observe answers once the tap is accepted or refused. Its events and its end come as events.
func (ca *authority) observe(args observeArgs) (any, error) {
	request := &tap.ObserveRequest{}
	if err := protojson.Unmarshal(args.Request, request); err != nil {
		return nil, err
	}
	channel, err := ca.channel(args.route, "tap")
	if err != nil {
		return nil, err
	}
	stream, err := tap.NewTapClient(channel).Observe(context.Background(), request)
	if err != nil {
		return nil, errors.Join(err, channel.Close())
	}
	go func() {
		defer channel.Close()
		for {
			event, err := stream.Recv()
			if err == nil {
				emit(object{"event": "tap", "tapped": toJSON(event)})
				continue
			}
			if errors.Is(err, io.EOF) {
				err = nil
			}
			emit(object{"event": "tap-end", "status": status.Code(err).String()})
			return
		}
	}()
	_, err = stream.Header()
	return nil, err
}
