package main

import (
	"encoding/json"
	"strings"
	"time"

	lrs "github.com/envoyproxy/go-control-plane/envoy/service/load_stats/v3"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
)

// loadSink serves load reporting, for which go-control-plane has bindings but no server. It asks
// for every cluster, and passes each request on to the test as a "load" event.
type loadSink struct{ interval time.Duration }

func (s loadSink) StreamLoadStats(stream lrs.LoadReportingService_StreamLoadStatsServer) error {
	label := strings.Join(metadata.ValueFromIncomingContext(stream.Context(), "stream-label"), ",")
	for first := true; ; first = false {
		request, err := stream.Recv()
		if err != nil {
			return err
		}
		text, err := protojson.Marshal(request)
		if err != nil {
			return err
		}
		emit(object{"event": "load", "label": label, "request": json.RawMessage(text)})
		if !first {
			continue
		}
		interval := durationpb.New(s.interval)
		err = stream.Send(&lrs.LoadStatsResponse{SendAllClusters: true, LoadReportingInterval: interval})
		if err != nil {
			return err
		}
	}
}

// decodeLoad gives a LoadStatsRequest in proto-JSON.
func decodeLoad(encoded []byte) (any, error) {
	request := new(lrs.LoadStatsRequest)
	if err := proto.Unmarshal(encoded, request); err != nil {
		return nil, err
	}
	text, err := protojson.Marshal(request)
	return json.RawMessage(text), err
}
