PROTO := ../../proto
BUILD ?= build
GENERATED := $(BUILD)/batchwire/v1/batchwire.pb.cc $(BUILD)/batchwire/v1/batchwire.grpc.pb.cc

$(BUILD)/read_batches: read_batches.cc $(PROTO)/batchwire/v1/batchwire.proto
	mkdir -p $(BUILD)
	protoc -I $(PROTO) --cpp_out=$(BUILD) --grpc_out=$(BUILD) \
		--plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) batchwire/v1/batchwire.proto
	$(CXX) -std=c++17 -Wall -Wextra -Werror -isystem $(BUILD) -o $@ read_batches.cc $(GENERATED) \
		$$(pkg-config --cflags --libs grpc++ protobuf)
