// Codecs for load reports: those we send to the control plane, and those that backends send us.
import * as requests from './generated/load-requests';
import * as responses from './generated/load-responses';

export type ClusterStats = requests.envoy.config.endpoint.v3.ClusterStats.$Properties;
export type LocalityStats = requests.envoy.config.endpoint.v3.UpstreamLocalityStats.$Properties;
export type LoadStatsResponse = responses.envoy.service.load_stats.v3.LoadStatsResponse;
export type OrcaLoadReport = responses.xds.data.orca.v3.OrcaLoadReport;

export const { LoadStatsRequest } = requests.envoy.service.load_stats.v3;
export const { LoadStatsResponse } = responses.envoy.service.load_stats.v3;
export const { OrcaLoadReportRequest } = requests.xds.service.orca.v3;
export const { OrcaLoadReport } = responses.xds.data.orca.v3;

export function toDuration(ms: number): { seconds: number; nanos: number } {
  return { seconds: Math.floor(ms / 1000), nanos: Math.floor((ms % 1000) * 1e6) };
}
