package main

import (
	"net/http"

	cds "github.com/envoyproxy/go-control-plane/envoy/service/cluster/v3"
	discovery "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	eds "github.com/envoyproxy/go-control-plane/envoy/service/endpoint/v3"
	ecds "github.com/envoyproxy/go-control-plane/envoy/service/extension/v3"
	lds "github.com/envoyproxy/go-control-plane/envoy/service/listener/v3"
	rds "github.com/envoyproxy/go-control-plane/envoy/service/route/v3"
	rtds "github.com/envoyproxy/go-control-plane/envoy/service/runtime/v3"
	sds "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	"google.golang.org/grpc"
)

func registerDiscovery(grpcServer *grpc.Server, xds server.Server) {
	discovery.RegisterAggregatedDiscoveryServiceServer(grpcServer, xds)
	lds.RegisterListenerDiscoveryServiceServer(grpcServer, xds)
	rds.RegisterRouteDiscoveryServiceServer(grpcServer, xds)
	rds.RegisterScopedRoutesDiscoveryServiceServer(grpcServer, xds)
	rds.RegisterVirtualHostDiscoveryServiceServer(grpcServer, xds)
	cds.RegisterClusterDiscoveryServiceServer(grpcServer, xds)
	eds.RegisterEndpointDiscoveryServiceServer(grpcServer, xds)
	eds.RegisterLocalityEndpointDiscoveryServiceServer(grpcServer, localityEndpoints{xds})
	sds.RegisterSecretDiscoveryServiceServer(grpcServer, xds)
	rtds.RegisterRuntimeDiscoveryServiceServer(grpcServer, xds)
	ecds.RegisterExtensionConfigDiscoveryServiceServer(grpcServer, xds)
}

// localityEndpoints adds the one service that go-control-plane's server has no method for.
type localityEndpoints struct{ xds server.Server }

func (s localityEndpoints) DeltaLocalityEndpoints(stream eds.LocalityEndpointDiscoveryService_DeltaLocalityEndpointsServer) error {
	return s.xds.DeltaStreamHandler(stream, lbEndpointType)
}

// reportMethod tells the test which gRPC method each stream is for.
func reportMethod(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	emit(object{"event": "method", "path": info.FullMethod})
	return handle(service, stream)
}

func restHandler(xds server.Server) http.HandlerFunc {
	gateway := server.HTTPGateway{Server: xds}
	return func(reply http.ResponseWriter, request *http.Request) {
		body, status, err := gateway.ServeHTTP(request)
		emit(object{"event": "poll", "path": request.URL.Path, "status": status})
		if err != nil {
			http.Error(reply, err.Error(), status)
			return
		}
		reply.Header().Set("Content-Type", "application/json")
		reply.WriteHeader(status)
		// A client that has gone away is no fault of the server's.
		_, _ = reply.Write(body)
	}
}
