// What the HTTP filters would do. None is run for real: that would spend tokens, and call services.
import { activeFilters } from '../../filters/chain';
import type { Exchange, Filter, Forecast } from '../../filters/filter';
import { RBAC } from '../../resources/listener/http-filters';
import type { Route, WeightedCluster } from '../../resources/model/routes';
import { percent } from '../../routing/describe';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Report } from './report';
import type { Table } from './walk';

export interface Passage {
  readonly route: Route;
  /** Unset if the route answers by itself. */
  readonly cluster: WeightedCluster | undefined;
  readonly share: number;
}

export function checkFilters(
  { http, virtualHost, routeConfiguration }: Table,
  { route, cluster, share }: Passage,
  env: Environment,
  report: Report,
): void {
  const { request } = report;
  const levels = [cluster, route, virtualHost, routeConfiguration].map(
    level => level?.filterOverrides ?? {},
  );
  const exchange: Exchange = {
    request,
    env,
    route: { route, virtualHost, cluster: cluster?.name ?? '' },
    preferEndpoint: () => undefined,
    onEnd: () => undefined,
  };
  for (const listed of http.filters) {
    const latest = listed.latest?.().get(listed.name);
    const config = latest ? { ...latest, disabled: listed.disabled } : listed;
    const [filter] = activeFilters([config], levels, env.runtime?.snapshot, request.protocol);
    if (!filter) continue;
    const subject = `Filter ${quote(listed.name)}`;
    if (config.type === RBAC && !config.problem && request.mayBeForGateway) {
      report.note('policy', `${subject} was not tried: on a gateway it judges by who is calling`);
      continue;
    }
    const forecast = foresee(filter, exchange);
    if (!forecast) report.note('policy', `${subject} also applies, and was not tried`);
    const { delayMs, refusal } = forecast ?? {};
    if (delayMs?.value && delayMs.share > 0) {
      const part = percent(delayMs.share * share);
      report.warn('policy', `${subject} delays ${part} of requests by ${delayMs.value} ms`);
    }
    if (!refusal || refusal.share === 0) continue;
    const part = percent(refusal.share * share);
    const problem = `${subject} refuses ${part} of requests: ${refusal.value.message}`;
    if (refusal.share >= 1) {
      return report.fail({ error: new XdsError('FILTER_FAILED', problem), share });
    }
    report.warn('policy', problem);
  }
}

/** Undefined if only a real request would tell. */
function foresee(filter: Filter, exchange: Exchange): Forecast | undefined {
  if (filter.foresee) return filter.foresee(exchange);
  if (!filter.onReroute) return undefined;
  // It counts nothing, since a real request may meet it any number of times.
  const value = filter.onReroute(exchange);
  return { refusal: value && { value, share: 1 } };
}
