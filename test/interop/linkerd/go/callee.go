package main

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
)

// textCodec sends a string as a gRPC message, as it is.
type textCodec struct{}

func (textCodec) Name() string { return "proto" }

func (textCodec) Marshal(value any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(value.(string))}, nil
}

func (textCodec) Unmarshal(data mem.BufferSlice, value any) error {
	*value.(*string) = string(data.Materialize())
	return nil
}

// admitted is a connection past its handshake and header. net/http takes it for plaintext.
type admitted struct {
	net.Conn
	state  tls.ConnectionState
	header *header
}

// inboundListener lets in only what an inbound sidecar that demands mutual TLS would.
type inboundListener struct {
	net.Listener
	config *tls.Config
	// The port that a transport header must name, or 0 on the application's own port.
	target int
}

func (l inboundListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		secured, err := l.admit(tls.Server(conn, l.config))
		if err == nil {
			return secured, nil
		}
		emit(object{"event": "refusal", "reason": err.Error()})
		conn.Close()
	}
}

func (l inboundListener) admit(conn *tls.Conn) (net.Conn, error) {
	if err := conn.Handshake(); err != nil {
		return nil, err
	}
	result := admitted{Conn: conn, state: conn.ConnectionState()}
	if l.target == 0 {
		return result, nil
	}
	if result.state.NegotiatedProtocol != transportALPN {
		return nil, errors.New("no ALPN on the inbound port")
	}
	h, err := readHeader(conn)
	if err == nil && h.Port != l.target {
		err = errors.New("the header names another port")
	}
	result.header = &h
	return result, err
}

type connKey struct{}

// startBackend starts a meshed pod that answers gRPC and HTTP with its name.
func (ca *authority) startBackend(args struct{ Name, Identity string }) (any, error) {
	answerGRPC := grpc.NewServer(grpc.ForceServerCodecV2(textCodec{}), grpc.UnknownServiceHandler(
		func(_ any, stream grpc.ServerStream) error {
			if err := stream.RecvMsg(new(string)); err != nil {
				return err
			}
			return stream.SendMsg(args.Name)
		}))
	server := &http.Server{Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, conn)
	}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn := r.Context().Value(connKey{}).(admitted)
		emit(object{
			"event": "call", "path": r.URL.Path, "authority": r.Host, "version": r.ProtoMajor,
			"clientId": clientID(conn.state), "servername": conn.state.ServerName, "header": conn.header,
		})
		switch {
		case conn.header != nil && conn.header.Protocol != 0 && conn.header.Protocol != r.ProtoMajor:
			http.Error(w, "the transport header named another protocol", http.StatusBadRequest)
		case strings.HasPrefix(r.Header.Get("content-type"), "application/grpc"):
			answerGRPC.ServeHTTP(w, r)
		default:
			io.WriteString(w, args.Name)
		}
	})

	config, err := ca.inboundConfig(args.Identity)
	if err != nil {
		return nil, err
	}
	application, port, err := listen()
	if err != nil {
		return nil, err
	}
	direct, inboundPort, err := listen()
	if err != nil {
		return nil, err
	}
	withALPN := config.Clone()
	withALPN.NextProtos = []string{transportALPN}
	go server.Serve(inboundListener{application, config, 0})
	go server.Serve(inboundListener{direct, withALPN, port})
	return object{"port": port, "inboundPort": inboundPort}, nil
}

func (ca *authority) inboundConfig(identity string) (*tls.Config, error) {
	config, err := ca.tlsConfig(identity)
	if err == nil {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	return config, err
}

// startSidecar puts an inbound port in front of a TCP server that the test runs on loopback.
func (ca *authority) startSidecar(args struct {
	Identity string
	Port     int
}) (any, error) {
	config, err := ca.inboundConfig(args.Identity)
	if err != nil {
		return nil, err
	}
	config.NextProtos = []string{transportALPN}
	direct, inboundPort, err := listen()
	if err != nil {
		return nil, err
	}
	listener := inboundListener{direct, config, args.Port}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go relay(conn.(admitted), args.Port)
		}
	}()
	return object{"port": args.Port, "inboundPort": inboundPort}, nil
}

func relay(conn admitted, port int) {
	defer conn.Close()
	emit(object{"event": "connection", "clientId": clientID(conn.state), "header": conn.header})
	server, err := net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	if err != nil {
		return
	}
	defer server.Close()
	go func() {
		io.Copy(server, conn)
		server.CloseWrite()
	}()
	io.Copy(conn, server)
}
