// The codec for Envoy's Metrics Service.
import * as requests from './generated/metrics-requests';

export type Metric = requests.io.prometheus.client.Metric.$Properties;
export type MetricFamily = requests.io.prometheus.client.MetricFamily.$Properties;

export const { MetricType } = requests.io.prometheus.client;
export const { StreamMetricsMessage } = requests.envoy.service.metrics.v3;
