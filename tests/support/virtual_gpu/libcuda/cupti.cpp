// CUPTI, which needs the real driver's private interface. torch's profiler therefore records only the host's events.
extern "C" {

int cuptiGetVersion(unsigned* version) { return *version = 0; }

// These ignore their arguments, so they declare none.
int cuptiActivityDisable() { return 0; }
int cuptiActivityEnable() { return 0; }
int cuptiActivityEnableCudaEventDeviceTimestamps() { return 0; }
int cuptiActivityEnableDriverApi() { return 0; }
int cuptiActivityEnableRuntimeApi() { return 0; }
int cuptiActivityFlushAll() { return 0; }
int cuptiActivityPopExternalCorrelationId() { return 0; }
int cuptiActivityPushExternalCorrelationId() { return 0; }
int cuptiActivityRegisterCallbacks() { return 0; }
int cuptiActivityRegisterTimestampCallback() { return 0; }
int cuptiActivitySetAttribute() { return 0; }
int cuptiEnableCallback() { return 0; }
int cuptiEnableDomain() { return 0; }
int cuptiFinalize() { return 0; }
int cuptiSubscribe() { return 0; }
int cuptiUnsubscribe() { return 0; }
}
