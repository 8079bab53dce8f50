package main

import (
	"context"

	discovery "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	"google.golang.org/genproto/googleapis/rpc/status"
)

// reportTraffic tells the test of every discovery request and response.
var reportTraffic = server.CallbackFuncs{
	StreamRequestFunc: func(stream int64, request *discovery.DiscoveryRequest) error {
		emit(object{
			"event":   "request",
			"variant": "sotw",
			"stream":  stream,
			"typeUrl": request.TypeUrl,
			"client":  request.GetNode().GetCluster(),
			"names":   orEmpty(request.ResourceNames),
			"version": request.VersionInfo,
			"nonce":   request.ResponseNonce,
			"error":   errorText(request.ErrorDetail),
		})
		return nil
	},
	StreamDeltaRequestFunc: func(stream int64, request *discovery.DeltaDiscoveryRequest) error {
		emit(object{
			"event":           "request",
			"variant":         "delta",
			"stream":          stream,
			"typeUrl":         request.TypeUrl,
			"client":          request.GetNode().GetCluster(),
			"names":           orEmpty(request.ResourceNamesSubscribe),
			"unsubscribe":     orEmpty(request.ResourceNamesUnsubscribe),
			"initialVersions": request.InitialResourceVersions,
			"nonce":           request.ResponseNonce,
			"error":           errorText(request.ErrorDetail),
		})
		return nil
	},
	StreamResponseFunc: func(_ context.Context, stream int64, _ *discovery.DiscoveryRequest, response *discovery.DiscoveryResponse) {
		heartbeats := 0
		for _, packed := range response.Resources {
			var wrapper discovery.Resource
			if packed.UnmarshalTo(&wrapper) == nil && wrapper.Resource == nil {
				heartbeats++
			}
		}
		emit(object{
			"event":      "response",
			"variant":    "sotw",
			"stream":     stream,
			"typeUrl":    response.TypeUrl,
			"version":    response.VersionInfo,
			"nonce":      response.Nonce,
			"resources":  len(response.Resources) - heartbeats,
			"heartbeats": heartbeats,
		})
	},
	StreamDeltaResponseFunc: func(stream int64, _ *discovery.DeltaDiscoveryRequest, response *discovery.DeltaDiscoveryResponse) {
		emit(object{
			"event":     "response",
			"variant":   "delta",
			"stream":    stream,
			"typeUrl":   response.TypeUrl,
			"version":   response.SystemVersionInfo,
			"nonce":     response.Nonce,
			"resources": len(response.Resources),
			"removed":   orEmpty(response.RemovedResources),
		})
	},
}

// errorText is null in an ACK.
func errorText(detail *status.Status) *string {
	if detail == nil {
		return nil
	}
	return &detail.Message
}

func orEmpty(names []string) []string {
	return append([]string{}, names...)
}
