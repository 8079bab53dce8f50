package main

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net"
	"sync"

	"github.com/linkerd/linkerd2-proxy-api/go/destination"
	"github.com/linkerd/linkerd2-proxy-api/go/identity"
	"github.com/linkerd/linkerd2-proxy-api/go/inbound"
	"github.com/linkerd/linkerd2-proxy-api/go/outbound"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

var responseTypes = map[string]proto.Message{
	"destination": &destination.Update{},
	"profiles":    &destination.DestinationProfile{},
	"outbound":    &outbound.OutboundPolicy{},
	"inbound":     &inbound.Server{},
}

type subject struct{ Topic, Key string }

// controllers gives each stream every message that the test has set for its subject, in order.
type controllers struct {
	ca       *authority
	mutex    sync.Mutex
	messages map[subject][]proto.Message
	changed  chan struct{}
}

func newControllers(ca *authority) *controllers {
	return &controllers{ca: ca, messages: map[subject][]proto.Message{}, changed: make(chan struct{})}
}

type setArgs struct {
	subject
	Message json.RawMessage
}

// set reads JSON by the bindings' field names, so our schema has no part in what is sent.
func (c *controllers) set(args setArgs) (any, error) {
	if responseTypes[args.Topic] == nil {
		return nil, fmt.Errorf("no topic is named %q", args.Topic)
	}
	message := proto.Clone(responseTypes[args.Topic])
	if err := protojson.Unmarshal(args.Message, message); err != nil {
		return nil, err
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if args.Topic == "destination" {
		c.messages[args.subject] = append(c.messages[args.subject], message)
	} else {
		c.messages[args.subject] = []proto.Message{message}
	}
	close(c.changed)
	c.changed = make(chan struct{})
	return nil, nil
}

func (c *controllers) serve(about subject, request proto.Message, stream grpc.ServerStream) error {
	report(stream.Context(), about.Topic, request)
	sent := map[proto.Message]bool{}
	for {
		c.mutex.Lock()
		messages, changed := c.messages[about], c.changed
		c.mutex.Unlock()
		for _, message := range messages {
			if sent[message] {
				continue
			}
			sent[message] = true
			if err := stream.SendMsg(message); err != nil {
				return err
			}
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
	}
}

func toJSON(message proto.Message) json.RawMessage {
	return json.RawMessage(protojson.MarshalOptions{}.Format(message))
}

func report(ctx context.Context, topic string, request proto.Message) {
	caller, _ := peer.FromContext(ctx)
	id := clientID(caller.Addr.(meshedAddr).conn.ConnectionState())
	emit(object{"event": "request", "topic": topic, "request": toJSON(request), "clientId": id})
}

type destinationServer struct {
	destination.UnimplementedDestinationServer
	*controllers
}

func (s destinationServer) Get(request *destination.GetDestination, stream destination.Destination_GetServer) error {
	return s.serve(subject{"destination", request.Path}, request, stream)
}

func (s destinationServer) GetProfile(request *destination.GetDestination, stream destination.Destination_GetProfileServer) error {
	return s.serve(subject{"profiles", request.Path}, request, stream)
}

type outboundServer struct {
	outbound.UnimplementedOutboundPoliciesServer
	*controllers
}

func (s outboundServer) Watch(request *outbound.TrafficSpec, stream outbound.OutboundPolicies_WatchServer) error {
	key := request.GetAuthority()
	if addr := request.GetAddr(); addr != nil {
		ip := net.IP(binary.BigEndian.AppendUint32(nil, addr.GetIp().GetIpv4()))
		key = fmt.Sprintf("%s:%d", ip, addr.GetPort())
	}
	return s.serve(subject{"outbound", key}, request, stream)
}

type inboundServer struct {
	inbound.UnimplementedInboundServerPoliciesServer
	*controllers
}

func (s inboundServer) WatchPort(request *inbound.PortSpec, stream inbound.InboundServerPolicies_WatchPortServer) error {
	return s.serve(subject{"inbound", fmt.Sprint(request.Port)}, request, stream)
}

// meshedListener ends TLS with no ALPN, as a controller's sidecar does. gRPC sees plaintext, and
// learns the caller from the remote address.
type meshedListener struct {
	net.Listener
	config *tls.Config
}

type meshedConn struct{ *tls.Conn }

type meshedAddr struct {
	net.Addr
	conn *tls.Conn
}

func (l meshedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return meshedConn{tls.Server(conn, l.config)}, nil
}

func (c meshedConn) RemoteAddr() net.Addr { return meshedAddr{c.Conn.RemoteAddr(), c.Conn} }

// start takes the TLS name of each controller, and gives their ports.
func (c *controllers) start(names map[string]string) (any, error) {
	ports := object{}
	for controller, name := range names {
		server := grpc.NewServer()
		switch controller {
		case "identity":
			identity.RegisterIdentityServer(server, identityServer{ca: c.ca})
		case "destination":
			destination.RegisterDestinationServer(server, destinationServer{controllers: c})
		case "policy":
			outbound.RegisterOutboundPoliciesServer(server, outboundServer{controllers: c})
			inbound.RegisterInboundServerPoliciesServer(server, inboundServer{controllers: c})
		}
		config, err := c.ca.tlsConfig(name)
		if err != nil {
			return nil, err
		}
		listener, port, err := listen()
		if err != nil {
			return nil, err
		}
		go server.Serve(meshedListener{listener, config})
		ports[controller] = port
	}
	anchors := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.ca.root.Raw})
	return object{"ports": ports, "trustAnchors": string(anchors)}, nil
}
