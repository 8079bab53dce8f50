/** What routing needs to know of a request, whatever its transport. */
export interface RouteRequest {
  /** Without the query. */
  readonly path: string;
  readonly isGrpc: boolean;
  /** `name` is in lower case. Repeated headers are joined with commas. */
  header(name: string): string | undefined;
  queryParameter(name: string): string | undefined;
}
