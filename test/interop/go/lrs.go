package main

import (
	"encoding/json"
	"time"

	lrs "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"
)

// loadSink serves load reporting, for which go-control-plane has bindings but no server. It asks
// for every cluster, and passes each request on to the test as a "load" event.
type loadSink struct{}

func (loadSink) StreamLoadStats(stream lrs.LoadReportingService_StreamLoadStatsServer) error {
	for first := true; ; first = false {
		request, err := stream.Recv()
		if err != nil {
			return err
		}
		text, err := protojson.Marshal(request)
		if err != nil {
			return err
		}
		emit(object{"event": "load", "request": json.RawMessage(text)})
		if !first {
			continue
		}
		interval := durationpb.New(100 * time.Millisecond)
		err = stream.Send(&lrs.LoadStatsResponse{SendAllClusters: true, LoadReportingInterval: interval})
		if err != nil {
			return err
		}
	}
}
