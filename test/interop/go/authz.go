package main

import (
	"context"
	"encoding/json"
	"net"
	"slices"
	"strings"
	"sync"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	auth "github.com/envoyproxy/go-control-plane/envoy/service/auth/v3"
	kinds "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
)

// authorizer is an authorization service. It lets in a request by its bearer token and a connection
// by its caller's principal, unless a test has given it an answer to send.
type authorizer struct {
	// Users has the name of each token's user.
	Users      map[string]string
	Principals []string

	mutex    sync.Mutex
	scripted *auth.CheckResponse
	requests []json.RawMessage
}

func (a *authorizer) Check(_ context.Context, request *auth.CheckRequest) (*auth.CheckResponse, error) {
	if err := request.ValidateAll(); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(request)
	if err != nil {
		return nil, err
	}
	a.mutex.Lock()
	defer a.mutex.Unlock()
	a.requests = append(a.requests, text)
	if a.scripted != nil {
		return a.scripted, nil
	}
	return a.decide(request.GetAttributes()), nil
}

func (a *authorizer) decide(attributes *auth.AttributeContext) *auth.CheckResponse {
	answer := func(code codes.Code) *auth.CheckResponse {
		return &auth.CheckResponse{Status: status.New(code, code.String()).Proto()}
	}
	header := func(key, value string) []*core.HeaderValueOption {
		return []*core.HeaderValueOption{{Header: &core.HeaderValue{Key: key, Value: value}}}
	}
	http := attributes.GetRequest().GetHttp()
	if http == nil {
		if slices.Contains(a.Principals, attributes.GetSource().GetPrincipal()) {
			return answer(codes.OK)
		}
		return answer(codes.PermissionDenied)
	}
	user, isKnown := a.Users[strings.TrimPrefix(http.Headers["authorization"], "Bearer ")]
	if !isKnown {
		response := answer(codes.Unauthenticated)
		response.HttpResponse = &auth.CheckResponse_DeniedResponse{DeniedResponse: &auth.DeniedHttpResponse{
			Status:  &kinds.HttpStatus{Code: kinds.StatusCode_Unauthorized},
			Headers: header("www-authenticate", "Bearer"),
			Body:    "who are you?",
		}}
		return response
	}
	response := answer(codes.OK)
	response.HttpResponse = &auth.CheckResponse_OkResponse{OkResponse: &auth.OkHttpResponse{
		Headers:         header("x-user", user),
		HeadersToRemove: []string{"authorization"},
	}}
	return response
}

func runAuthorizer([]string) error {
	service := &authorizer{}
	server := grpc.NewServer()
	auth.RegisterAuthorizationServer(server, service)
	defer server.Stop()
	return serveCommands(map[string]handler{
		// Takes {users, principals}, and gives the port.
		"start": func(args json.RawMessage) (any, error) {
			if err := json.Unmarshal(args, service); err != nil {
				return nil, err
			}
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return nil, err
			}
			go server.Serve(listener)
			return listener.Addr().(*net.TCPAddr).Port, nil
		},
		// Takes the CheckResponse to send from now on.
		"answer": func(args json.RawMessage) (any, error) {
			service.mutex.Lock()
			defer service.mutex.Unlock()
			service.scripted = &auth.CheckResponse{}
			return nil, protojson.Unmarshal(args, service.scripted)
		},
		// Gives the CheckRequests that have come since it was last asked.
		"requests": func(json.RawMessage) (any, error) {
			service.mutex.Lock()
			defer service.mutex.Unlock()
			requests := append([]json.RawMessage{}, service.requests...)
			service.requests = nil
			return requests, nil
		},
	})
}
