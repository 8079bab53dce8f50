export { coversLoss, coversRequest, coversResponse } from '../../routing/retry-conditions';
