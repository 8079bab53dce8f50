package main

import (
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	xdscreds "google.golang.org/grpc/credentials/xds"
	"google.golang.org/grpc/xds"
)

// runServer runs grpc-go's xDS servers, bootstrapped by GRPC_XDS_BOOTSTRAP_CONFIG. They answer as
// backends do, and report each change of state as the event "mode".
func runServer([]string) error {
	credentials, err := xdscreds.NewServerCredentials(xdscreds.ServerOptions{FallbackCreds: insecure.NewCredentials()})
	if err != nil {
		return err
	}
	servers := map[int]*xds.GRPCServer{}
	return serveCommands(map[string]handler{
		"start": withArgs(func(name string) (any, error) {
			b := &backend{name: name}
			server, err := xds.NewGRPCServer(grpc.Creds(credentials), grpc.UnknownServiceHandler(b.answer),
				xds.ServingModeCallback(reportMode))
			if err != nil {
				return nil, err
			}
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return nil, err
			}
			port := listener.Addr().(*net.TCPAddr).Port
			servers[port] = server
			go server.Serve(listener)
			return port, nil
		}),
		"stop": withArgs(func(port int) (any, error) {
			servers[port].Stop()
			delete(servers, port)
			return nil, nil
		}),
	})
}

func reportMode(address net.Addr, change xds.ServingModeChangeArgs) {
	emit(object{"event": "mode", "port": address.(*net.TCPAddr).Port, "mode": change.Mode.String()})
}
