package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

const (
	// Connections are ended gracefully as they age, so that handshakes never stop.
	connectionAge = 10 * time.Second
	slowCall      = 100 * time.Millisecond
)

// A member is a backend of the soak. It requires a client certificate, and answers a call with its
// own name and the call's text. A text that starts with "slow" is answered late.
type member struct {
	name    string
	clients atomic.Pointer[x509.CertPool]
	stop    func() error
}

type memberSpec struct{ Name, Protocol, Cert, Key, Roots string }

func runFleet([]string) error {
	members := map[string]*member{}
	return serveCommands(map[string]handler{
		// The protocol is grpc, http1 or http2. Gives the port.
		"start": withArgs(func(spec memberSpec) (any, error) {
			m := &member{name: spec.Name}
			members[spec.Name] = m
			return m.start(spec)
		}),
		// Lets calls finish first.
		"stop": withArgs(func(name string) (any, error) {
			defer delete(members, name)
			return nil, members[name].stop()
		}),
		// Every running member accepts clients of this authority too.
		"trust": withArgs(func(root string) (any, error) {
			for _, m := range members {
				m.trust(m.clients.Load().Clone(), root)
			}
			return nil, nil
		}),
	})
}

func (m *member) trust(pool *x509.CertPool, roots string) {
	pool.AppendCertsFromPEM([]byte(roots))
	m.clients.Store(pool)
}

func (m *member) start(spec memberSpec) (int, error) {
	pair, err := tls.X509KeyPair([]byte(spec.Cert), []byte(spec.Key))
	if err != nil {
		return 0, err
	}
	m.trust(x509.NewCertPool(), spec.Roots)
	alpn := "h2"
	if spec.Protocol == "http1" {
		alpn = "http/1.1"
	}
	config := &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{
			Certificates: []tls.Certificate{pair},
			ClientAuth:   tls.RequireAndVerifyClientCert,
			ClientCAs:    m.clients.Load(),
			NextProtos:   []string{alpn},
		}, nil
	}}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	if spec.Protocol == "grpc" {
		m.serveGRPC(listener, config)
	} else {
		m.serveHTTP(listener, config)
	}
	return listener.Addr().(*net.TCPAddr).Port, nil
}

func (m *member) answer(text string) string {
	if strings.HasPrefix(text, "slow") {
		time.Sleep(slowCall)
	}
	return m.name + " " + text
}

func (m *member) serveGRPC(listener net.Listener, config *tls.Config) {
	server := grpc.NewServer(
		grpc.Creds(credentials.NewTLS(config)),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: connectionAge}),
		grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
			var text wrapperspb.StringValue
			if err := stream.RecvMsg(&text); err != nil {
				return err
			}
			return stream.SendMsg(wrapperspb.String(m.answer(text.Value)))
		}))
	m.stop = func() error {
		server.GracefulStop()
		return nil
	}
	go server.Serve(listener)
}

type openedAt struct{}

func (m *member) serveHTTP(listener net.Listener, config *tls.Config) {
	server := &http.Server{
		ErrorLog: log.New(io.Discard, "", 0),
		ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
			return context.WithValue(ctx, openedAt{}, time.Now())
		},
		Handler: http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
			text, err := io.ReadAll(request.Body)
			if err != nil {
				http.Error(response, err.Error(), http.StatusBadRequest)
				return
			}
			// Over HTTP/2, Go turns this header into a GOAWAY.
			if time.Since(request.Context().Value(openedAt{}).(time.Time)) > connectionAge {
				response.Header().Set("Connection", "close")
			}
			io.WriteString(response, m.answer(string(text)))
		}),
	}
	m.stop = func() error {
		// Shutdown would wait seconds for a connection that has yet to carry a request.
		ctx, cancel := context.WithTimeout(context.Background(), slowCall)
		defer cancel()
		if err := server.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		return nil
	}
	go server.Serve(tls.NewListener(listener, config))
}
