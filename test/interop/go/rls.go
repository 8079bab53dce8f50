package main

import (
	"context"
	"encoding/json"
	"net"
	"strings"
	"sync"
	"time"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"
)

// rateLimiter is a Rate Limit Service that gives each descriptor of each domain the same number of
// hits, in a window that never ends.
type rateLimiter struct {
	mutex    sync.Mutex
	limit    uint32
	hits     map[string]uint64
	requests []json.RawMessage
}

func (r *rateLimiter) ShouldRateLimit(_ context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	if err := request.ValidateAll(); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(request)
	if err != nil {
		return nil, err
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.requests = append(r.requests, text)
	response := &rls.RateLimitResponse{
		OverallCode:          rls.RateLimitResponse_OK,
		RequestHeadersToAdd:  []*core.HeaderValue{{Key: "x-counted", Value: request.Domain}},
		ResponseHeadersToAdd: []*core.HeaderValue{{Key: "x-limiter", Value: "go"}},
	}
	for _, descriptor := range request.Descriptors {
		parts := []string{request.Domain}
		for _, entry := range descriptor.Entries {
			parts = append(parts, entry.Key, entry.Value)
		}
		key := strings.Join(parts, "\x00")
		if descriptor.HitsAddend != nil {
			r.hits[key] += descriptor.HitsAddend.Value
		} else {
			r.hits[key] += uint64(max(request.HitsAddend, 1))
		}
		verdict := &rls.RateLimitResponse_DescriptorStatus{
			Code: rls.RateLimitResponse_OK,
			CurrentLimit: &rls.RateLimitResponse_RateLimit{
				Name:            descriptor.Entries[0].Key,
				RequestsPerUnit: r.limit,
				Unit:            rls.RateLimitResponse_RateLimit_MINUTE,
			},
			DurationUntilReset: durationpb.New(time.Minute),
		}
		if r.hits[key] > uint64(r.limit) {
			verdict.Code = rls.RateLimitResponse_OVER_LIMIT
			response.OverallCode = rls.RateLimitResponse_OVER_LIMIT
			response.RawBody = []byte("slow down")
		} else {
			verdict.LimitRemaining = r.limit - uint32(r.hits[key])
		}
		response.Statuses = append(response.Statuses, verdict)
	}
	return response, nil
}

func runRateLimiter([]string) error {
	limiter := &rateLimiter{hits: map[string]uint64{}}
	server := grpc.NewServer()
	rls.RegisterRateLimitServiceServer(server, limiter)
	defer server.Stop()
	return serveCommands(map[string]handler{
		// Takes the limit, and gives the port.
		"start": func(args json.RawMessage) (any, error) {
			if err := json.Unmarshal(args, &limiter.limit); err != nil {
				return nil, err
			}
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return nil, err
			}
			go server.Serve(listener)
			return listener.Addr().(*net.TCPAddr).Port, nil
		},
		"requests": func(json.RawMessage) (any, error) {
			limiter.mutex.Lock()
			defer limiter.mutex.Unlock()
			return limiter.requests, nil
		},
	})
}
