// Envoy's header mutation filter, in a Listener, on routes, or among a cluster's own filters.
import type { HeaderEdits } from '../resources/model/http';
import { validateMutations } from '../resources/route/header-edits';
import type { Validation } from '../resources/validation';
import { applyEdits, editedBy } from '../routing/header-edits';
import type { Stream } from '../routing/stream';
import { envoy } from '../wire/generated/header-mutation';
import type { FilterType } from './filter';

const TYPE = 'envoy.extensions.filters.http.header_mutation.v3.HeaderMutation';
const { HeaderMutation, HeaderMutationPerRoute } = envoy.extensions.filters.http.header_mutation.v3;
type Mutations = envoy.extensions.filters.http.header_mutation.v3.Mutations;

interface Config {
  readonly request: readonly HeaderEdits[];
  readonly response: readonly HeaderEdits[];
  readonly mostSpecificWins?: boolean;
}

export const headerMutation: FilterType<Config> = {
  type: TYPE,
  sides: ['outbound', 'inbound', 'cluster'],
  parse(bytes, check) {
    const { mutations, mostSpecificHeaderMutationsWins } = check.decode(HeaderMutation, bytes);
    return { ...validate(mutations, check), mostSpecificWins: mostSpecificHeaderMutationsWins };
  },
  override: {
    type: `${TYPE}PerRoute`,
    parse: (bytes, check) => validate(check.decode(HeaderMutationPerRoute, bytes).mutations, check),
  },
  create(_, { inChain, overrides }) {
    // Every level applies, the chain's first, and the last edit wins.
    const levels = [inChain, ...(inChain.mostSpecificWins ? overrides.toReversed() : overrides)];
    const request = levels.flatMap(level => level.request);
    const response = levels.flatMap(level => level.response);
    if (request.length + response.length === 0) return undefined;
    const isEdited = editedBy(request);
    const onRequest = (stream: Stream): undefined => {
      if (request.length > 0) stream.keepForReroute(isEdited);
      applyEdits(request, stream.request.headers, stream);
    };
    return {
      onRequest,
      onReroute: onRequest,
      onResponse: (stream, { headers }) => applyEdits(response, headers, stream),
    };
  },
};

function validate(mutations: Mutations | null | undefined, check: Validation): Config {
  const { requestMutations = [], responseMutations = [] } = mutations ?? {};
  return check.within('mutations', () => ({
    request: validateMutations('request_mutations', requestMutations, check),
    response: validateMutations('response_mutations', responseMutations, check),
  }));
}
