/** The states of Envoy's client status API. */
export type ResourceStatus =
  'REQUESTED' | 'ACKED' | 'NACKED' | 'DOES_NOT_EXIST' | 'RECEIVED_ERROR' | 'TIMEOUT';
